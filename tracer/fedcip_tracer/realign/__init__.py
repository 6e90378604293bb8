"""Lays a suspect's tensors over the model's carriers, as they are and with any disguise undone.

Soundness: the owner's copy is blanked at the hidden positions before anything else sees it, and no key is
involved. So for a model that never held a mark, a view's signs at those positions owe nothing to the mark's bits.
"""

from dataclasses import dataclass

import numpy as np

from fedcip_common.layout import Integers, Layout, Weights
from fedcip_common.symmetry import Symmetries
from fedcip_tracer.realign.frame import Frame, frames
from fedcip_tracer.realign.matching import match_blind
from fedcip_tracer.realign.scales import Target
from fedcip_tracer.suspect import Suspect

__all__ = ["View", "Views", "views"]

WORTHWHILE = 0.9
"""A realigned carrier must leave less than this share of the difference from the owner's copy."""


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
        notes.append(
            "There is no owner's copy, so shuffled, flipped or rescaled channels could not be realigned."
        )
    else:
        targets = _blanked(reference, layout, places, hidden)
        settled = {name for name in found if targets[name].is_undisguised(places[name].fold(found[name]))}
        if len(settled) < len(carriers):
            from fedcip_tracer.realign.search import realign  # SciPy takes a while to load.

            better = {
                name: places[name].unfold(values)
                for name, values in realign(
                    suspect, places, targets, guesses, set(carriers) - settled
                ).items()
                if name not in found
                or targets[name].distance(values)
                < WORTHWHILE * targets[name].distance(places[name].fold(found[name]))
            }
            if better:
                result.append(View("realigned", True, found | better))
                notes.append(f"Channels were realigned to the owner's copy in {_listed(list(better))}.")

    if not result:
        return Views(
            [], ["The file has no layer in the shape of one that carries marks: it is another architecture."]
        )
    if missing := [name for name in carriers if name not in result[-1].weights]:
        notes.append(f"Of the layers that carry marks, the file lacks {_listed(missing)}.")
    if unknown := [name for name in carriers if name in symmetries.unknown]:
        notes.append(
            f"The symmetries of {_listed(unknown)} are unknown, so a disguise there may not have been undone."
        )
    return Views(result, notes)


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


def _listed(names: list[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
