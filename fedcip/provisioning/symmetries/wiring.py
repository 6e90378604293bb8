"""Which channels must move together, and which tensors they pass through.

A *wire* is the channels that one layer puts out. Wires that meet, as in a residual sum, share their order and
their scale. A norm layer starts a wire that has the order of the one before it, and a scale of its own.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import lcm
from typing import Any, NamedTuple

from fedcip_common.model.symmetry import Axis, Effect, Permutation, Scaling, Symmetries, Term


@dataclass(eq=False)
class Wire:
    size: int
    order: object
    scale: object
    """Wires that hold the same object here, or in `order`, share that symmetry."""
    movable: bool = True
    signs: bool = True
    magnitudes: bool = True
    unknown: bool = False
    parts: int = 1


class Span(NamedTuple):
    """A wire's channels along an axis, each filling `repeat` indices."""

    wire: Wire
    repeat: int = 1


Runs = tuple[Span, ...]


class Junction(NamedTuple):
    """One operation's use of one axis of a tensor."""

    runs: Runs
    effect: Effect | None
    epsilon: float = 0.0


def limit(runs: Runs, *, signs: bool = False, magnitudes: bool = False) -> None:
    """Rule out the scalings that are not named."""
    for wire, _ in runs:
        wire.signs &= signs
        wire.magnitudes &= magnitudes


def pin(runs: Runs, *, unknown: bool = False) -> None:
    """Rule out every change."""
    limit(runs)
    for wire, _ in runs:
        wire.movable = False
        wire.unknown |= unknown


class Wiring:
    def __init__(self) -> None:
        self.wires: list[Wire] = []
        self.uses: dict[str, dict[int, dict[int, list[Junction]]]] = defaultdict(dict)
        """Contacts by tensor, operation and axis."""
        self.opaque: set[str] = set()
        """Tensors that went into an operation for which there is no rule."""
        self.unknown: set[str] = set()

    def start(self, size: int) -> Runs:
        self.wires.append(Wire(size, object(), object()))
        return (Span(self.wires[-1]),)

    def follow(self, runs: Runs) -> Runs:
        """New wires in the same order, with scales of their own."""
        followers = tuple(Span(Wire(wire.size, wire.order, object()), repeat) for wire, repeat in runs)
        self.wires += [run.wire for run in followers]
        return followers

    def join(self, first: Runs, second: Runs, *, scale: bool = True) -> None:
        if [(w.size, repeat) for w, repeat in first] != [(w.size, repeat) for w, repeat in second]:
            pin(first + second, unknown=True)
            return
        for (kept, _), (merged, _) in zip(first, second, strict=True):
            old_order, old_scale = merged.order, merged.scale
            for wire in self.wires:
                if wire.order is old_order:
                    wire.order = kept.order
                if scale and wire.scale is old_scale:
                    wire.scale = kept.scale

    def symmetries(self, names: Mapping[str, Sequence[str]]) -> Symmetries:
        """Sum up. `names` gives every name of each tensor, under its first."""
        contacts = {tensor: self._reconcile(tensor) for tensor in self.uses}
        axes: dict[object, dict[Axis, None]] = defaultdict(dict)
        terms: dict[object, list[Term]] = defaultdict(list)
        for wire, contact, place in _places(contacts, names):
            axes[wire.order][Axis(**place)] = None
            if contact.effect:
                terms[wire.scale].append(Term(**place, effect=contact.effect, epsilon=contact.epsilon))

        doubtful = self.unknown | self.opaque | (names.keys() - self.uses.keys())
        unknown = {name for tensor in doubtful for name in names[tensor]}
        permutations, scalings = [], []
        for order, places in axes.items():
            wires = [wire for wire in self.wires if wire.order is order]
            if any(wire.unknown for wire in wires):
                unknown |= {axis.tensor for axis in places}
            if all(wire.movable for wire in wires):
                parts = lcm(*(wire.parts for wire in wires))
                permutations.append(Permutation(size=wires[0].size, axes=tuple(places), parts=parts))
        for scale, found in terms.items():
            wires = [wire for wire in self.wires if wire.scale is scale]
            signs, magnitudes = all(w.signs for w in wires), all(w.magnitudes for w in wires)
            if (
                signs
                and magnitudes
                and sum(wire.order is wires[0].order for wire in self.wires) == len(wires)
            ):
                # Nothing treats these channels one by one, so any invertible matrix may mix them.
                unknown |= {term.tensor for term in found}
            if signs or magnitudes:
                scalings.append(
                    Scaling(size=wires[0].size, terms=tuple(found), signs=signs, magnitudes=magnitudes)
                )
        return Symmetries(
            permutations=tuple(permutations), scalings=tuple(scalings), unknown=tuple(sorted(unknown))
        )

    def _reconcile(self, tensor: str) -> dict[int, list[Junction]]:
        """A tensor can change in one way only, so all its uses must agree. Returns the first."""
        uses = list(self.uses[tensor].values())
        for use in uses:
            for axis, contacts in use.items():
                runs = tuple(run for contact in contacts for run in contact.runs)
                if tensor in self.opaque or any(axis not in other for other in uses):
                    pin(runs, unknown=tensor in self.opaque)
                    continue
                first = uses[0][axis]
                if [contact.effect for contact in contacts] == [contact.effect for contact in first]:
                    for one, other in zip(first, contacts, strict=True):
                        self.join(one.runs, other.runs)
                else:
                    self.join(first[0].runs, contacts[0].runs, scale=False)
                    limit(runs + tuple(run for contact in first for run in contact.runs))
        return uses[0]


def _places(
    contacts: Mapping[str, Mapping[int, list[Junction]]], names: Mapping[str, Sequence[str]]
) -> Iterator[tuple[Wire, Junction, dict[str, Any]]]:
    for tensor, use in contacts.items():
        for axis, contact in ((key, item) for key, items in use.items() for item in items):
            start = 0
            for wire, repeat in contact.runs:
                for name in names[tensor]:
                    yield wire, contact, {"tensor": name, "axis": axis, "start": start, "repeat": repeat}
                start += wire.size * repeat
