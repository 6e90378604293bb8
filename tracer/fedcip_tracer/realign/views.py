"""Lays a suspect's tensors over the model's carriers, as they are and with any disguise undone.

Soundness: the owner's copy is blanked at the hidden positions before anything else sees it, and no key is
involved. So for a model that never held a mark, a view's signs there owe nothing to the mark's bits. The
suspect is masked likewise once its channels have a place. Until then nobody can say which of its values are
the hidden ones, but there is nothing for them to be matched against.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fedcip_common.errors import InputError
from fedcip_common.model.layout import Floats, Integers, Layout, Weights
from fedcip_common.model.symmetry import Symmetries
from fedcip_common.watermark.fingerprints import rms
from fedcip_tracer.realign.frame import Frame, frames
from fedcip_tracer.realign.matching import Source, match_blind, without
from fedcip_tracer.realign.scales import Target
from fedcip_tracer.report.text import listed
from fedcip_tracer.suspect import limits
from fedcip_tracer.suspect.loading import Suspect

UNMOVED = 0.9
"""A layer that correlates this well with itself as found was not disguised."""


@dataclass(frozen=True)
class View:
    name: str
    weights: Weights
    """The carriers that could be matched, under the layout's names and in its shapes."""


@dataclass(frozen=True)
class Views:
    views: list[View]
    notes: list[str]


def views(
    suspect: Suspect,
    layout: Layout,
    symmetries: Symmetries,
    reference: Weights | None,
    hidden: Integers,
    noise: Mapping[str, float],
) -> Views:
    """Of every copy in the file. `reference` is the owner's copy, `hidden` all marks' positions, and `noise`
    the RMS by which each carrier of an untouched copy differs from it."""
    places = frames(layout, symmetries)
    carriers = [tensor.name for tensor in layout.carriers]
    blanks = {tensor.name: indices for tensor, _, indices in layout.locate(hidden)}
    targets = targets_of(reference, blanks, places, noise) if reference else None
    result, used = _views_of_one(suspect, places, targets, carriers)
    if unknown := [name for name in carriers if name in symmetries.unknown and result.views]:
        result.notes.append(
            f"The symmetries of {listed(unknown)} are unknown, so a disguise there may not have been undone."
        )
    name, copies = suspect.name, 1
    main = {tensor.name for tensor in layout.main_carriers}
    while used and match_blind(suspect := without(suspect, used), places).keys() >= main:
        more, used = _views_of_one(suspect, places, targets, carriers)
        if used:
            result.views.extend(more.views)
            if (copies := copies + 1) > limits.MAX_MODELS:
                raise InputError(
                    f"Cannot use the suspect {name}: it holds over {limits.MAX_MODELS} models. Split it."
                )
    if copies > 1:
        result.notes.append(f"The file holds {copies} copies of the model, and each was examined.")
    return result


def _views_of_one(
    suspect: Suspect, places: dict[str, Frame], targets: dict[str, Target] | None, carriers: list[str]
) -> tuple[Views, set[str]]:
    """The likeliest copy, and the keys of its tensors if it is one."""
    guesses = match_blind(suspect, places)
    found = {name: guesses[name].read() for name in carriers if name in guesses}
    result = [View("as found", found)] if found else []
    keys, notes = {name: source.key for name, source in guesses.items()}, []

    if targets is None:
        placed = sure = found
        notes.append(
            "There is no owner's copy, so shuffled, flipped or rescaled channels were not realigned."
        )
    else:
        placed, doubtful, realigned = matched(suspect, places, targets, guesses, found, carriers)
        keys |= realigned
        # A doubtful layer may hold the last trace of a fingerprint, or be a stranger that drowns the rest.
        sure = {name: values for name, values in placed.items() if name not in doubtful}
        for label, weights in (("realigned", sure), ("realigned, with doubtful layers", placed)):
            if weights and not any(_is_same(weights, view.weights) for view in result):
                result.append(View(label, weights))
        if moved := [name for name in sure if _was_moved(sure[name], found.get(name))]:
            notes.append(
                f"Channels were realigned to the owner's copy in the layer{'s' * (len(moved) > 1)} "
                f"{listed(moved)}."
            )
        if doubtful:
            notes.append(f"The file only faintly resembles the owner's copy in {listed(sorted(doubtful))}.")

    if not result:
        return Views(
            [], ["No layer of the file matches one that carries a watermark: it is another architecture."]
        ), set()
    if missing := [name for name in carriers if name not in placed]:
        notes.append(
            f"Of the layers that carry a watermark, nothing in the file resembles {listed(missing)}."
        )
    return Views(result, notes), {
        key for name, key in keys.items() if sure and (name in sure or name not in carriers)
    }


def _was_moved(restored: Floats, found: Floats | None) -> bool:
    """Fitting a model of another round to the owner's copy changes its scales a little, too."""
    if found is None or found is restored:
        return found is None
    return bool(np.vdot(restored, found) < UNMOVED * restored.size * rms(restored) * rms(found))


def matched(
    suspect: Suspect,
    places: dict[str, Frame],
    targets: dict[str, Target],
    guesses: dict[str, Source],
    found: Weights,
    carriers: list[str],
) -> tuple[Weights, set[str], dict[str, str]]:
    """The carriers that resemble the owner's, realigned where that is worthwhile. Then the doubtful ones,
    and the suspect's keys for those that had to be searched for."""
    blocks = {name: places[name].fold(values) for name, values in found.items()}
    restored = {}
    for name, block in blocks.items():
        frame, target = places[name], targets[name]
        if target.is_close(block):
            restored[name] = block
            continue
        fitted = target.unmixed(block) if frame.mixable else target.rescaled(block)
        is_in_order = target.is_in_order(fitted, frame.moving)
        is_done = frame.mixable or (is_in_order and target.is_close(fitted))
        if not is_done and frame.is_unknown and (regrouped := _unmixed(target, block)) is not None:
            restored[name] = regrouped
        elif is_in_order:
            restored[name] = fitted
    doubtful, keys = set[str](), dict[str, str]()
    if wanted := set(carriers) - restored.keys():
        from fedcip_tracer.realign.search import realign  # SciPy takes a while to load.

        # A layer that is in order is searched only for what it can tell its neighbours.
        searched = {
            name: target
            for name, target in targets.items()
            if name not in restored or any(side.links for side in places[name].sides)
        }
        rest = without(suspect, {guesses[name].key for name in restored if name not in searched})
        reordered, doubtful, keys = realign(rest, places, searched, guesses, wanted)
        restored |= reordered

    def better(name: str) -> Floats:
        if name in found and (
            restored[name] is blocks[name] or not targets[name].prefers(restored[name], blocks[name])
        ):
            keys.pop(name, None)
            return found[name]
        return places[name].unfold(restored[name])

    return {name: better(name) for name in carriers if name in restored}, doubtful, keys


def _unmixed(target: Target, block: Floats) -> Floats | None:
    if block.shape[2] > 1:
        return None
    from fedcip_tracer.realign.mixing import Unmixer  # SciPy takes a while to load.

    attempts = (Unmixer(target, side).unmixed(block) for side in (0, 1))
    return next((each for each in attempts if each is not None), None)


def _is_same(first: Weights, second: Weights) -> bool:
    return first.keys() == second.keys() and all(first[name] is second[name] for name in first)


def targets_of(
    reference: Weights, blanks: Mapping[str, Integers], places: dict[str, Frame], noise: Mapping[str, float]
) -> dict[str, Target]:
    """The only function that reads the owner's copy. `blanks` are the flat indices that it hides."""
    targets = {}
    for name, frame in places.items():
        if name in reference:
            visible = np.ones(frame.shape, bool)
            visible.flat[blanks.get(name, [])] = False
            values = np.where(visible, reference[name], np.float32(0)) if name in blanks else reference[name]
            targets[name] = Target(
                frame.fold(values), frame.fold(visible), frame.scalable, noise.get(name, 0)
            )
    return targets
