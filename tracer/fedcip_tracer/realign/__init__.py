"""Lays a suspect's tensors over the model's carriers, as they are and with any disguise undone.

Soundness: the owner's copy is blanked at the hidden positions before anything else sees it, and no key is
involved. So for a model that never held a mark, a view's signs there owe nothing to the mark's bits. The
suspect is masked likewise once its channels have a place. Until then nobody can say which of its values are
the hidden ones, but there is nothing for them to be matched against.
"""

from dataclasses import dataclass

import numpy as np

from fedcip_common.layout import Floats, Integers, Layout, Weights
from fedcip_common.symmetry import Symmetries
from fedcip_tracer.realign.frame import Frame, frames
from fedcip_tracer.realign.matching import Source, match_blind
from fedcip_tracer.realign.scales import Target
from fedcip_tracer.suspect import Suspect
from fedcip_tracer.wording import listed

__all__ = ["View", "Views", "views"]


@dataclass(frozen=True)
class View:
    name: str
    used_reference: bool
    weights: Weights
    """The carriers that could be matched, under the layout's names and in its shapes."""


@dataclass(frozen=True)
class Views:
    views: list[View]
    notes: list[str]


def views(
    suspect: Suspect, layout: Layout, symmetries: Symmetries, reference: Weights | None, hidden: Integers
) -> Views:
    """`reference` is the owner's copy, and `hidden` the positions of all marks."""
    places = frames(layout, symmetries)
    carriers = [tensor.name for tensor in layout.carriers]
    guesses = match_blind(suspect, places)
    found = {name: guesses[name].read() for name in carriers if name in guesses}
    result = [View("as found", False, found)] if found else []
    notes = []

    if reference is None:
        matched = found
        notes.append(
            "There is no owner's copy, so shuffled, flipped or rescaled channels were not realigned."
        )
    else:
        targets = _blanked(reference, layout, places, hidden)
        matched, doubtful = _matched(suspect, places, targets, guesses, found, carriers)
        # A doubtful layer may hold the last trace of a fingerprint, or be a stranger that drowns the rest.
        sure = {name: values for name, values in matched.items() if name not in doubtful}
        for label, weights in (("realigned", sure), ("realigned, with doubtful layers", matched)):
            if weights and not any(_is_same(weights, view.weights) for view in result):
                result.append(View(label, True, weights))
        if changed := [name for name in sure if sure[name] is not found.get(name)]:
            notes.append(f"Channels were realigned to the owner's copy in {listed(changed)}.")
        if doubtful:
            notes.append(f"The file only faintly resembles the owner's copy in {listed(sorted(doubtful))}.")

    if not result:
        return Views([], ["No layer of the file matches one that carries marks: it is another architecture."])
    if missing := [name for name in carriers if name not in matched]:
        notes.append(f"Of the layers that carry marks, nothing in the file resembles {listed(missing)}.")
    if unknown := [name for name in carriers if name in symmetries.unknown]:
        notes.append(
            f"The symmetries of {listed(unknown)} are unknown, so a disguise there may not have been undone."
        )
    return Views(result, notes)


def _matched(
    suspect: Suspect,
    places: dict[str, Frame],
    targets: dict[str, Target],
    guesses: dict[str, Source],
    found: Weights,
    carriers: list[str],
) -> tuple[Weights, set[str]]:
    """The carriers that resemble the owner's, realigned where that is worthwhile, and the doubtful ones."""
    blocks = {name: places[name].fold(values) for name, values in found.items()}
    restored = {}
    for name, block in blocks.items():
        frame, target = places[name], targets[name]
        fitted = target.unmixed(block) if frame.mixable else target.rescaled(block)
        if target.is_in_order(fitted, frame.moving):
            restored[name] = fitted
    doubtful: set[str] = set()
    if wanted := set(carriers) - restored.keys():
        from fedcip_tracer.realign.search import realign  # SciPy takes a while to load.

        reordered, doubtful = realign(suspect, places, targets, guesses, wanted)
        restored |= reordered

    def better(name: str) -> Floats:
        if name in found and not targets[name].prefers(restored[name], blocks[name]):
            return found[name]
        return places[name].unfold(restored[name])

    return {name: better(name) for name in carriers if name in restored}, doubtful


def _is_same(first: Weights, second: Weights) -> bool:
    return first.keys() == second.keys() and all(first[name] is second[name] for name in first)


def _blanked(
    reference: Weights, layout: Layout, places: dict[str, Frame], hidden: Integers
) -> dict[str, Target]:
    """The only function that reads the owner's copy."""
    blanks = {tensor.name: indices for tensor, _, indices in layout.locate(hidden)}
    targets = {}
    for name, frame in places.items():
        if name in reference:
            visible = np.ones(frame.shape, bool)
            visible.flat[blanks.get(name, [])] = False
            values = np.where(visible, reference[name], np.float32(0))
            targets[name] = Target(frame.fold(values), frame.fold(visible), frame.scalable)
    return targets
