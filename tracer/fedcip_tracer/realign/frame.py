"""Sees every weight tensor as a *block*: rows x columns x taps.

Rows and columns are the two *sides*, whose channels a disguise can move and scale. The taps, such as a
kernel's or those of a flattened feature map, stay in place.
"""

from dataclasses import dataclass
from math import gcd
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedcip_common.model.layout import Layout, Tensor
from fedcip_common.model.symmetry import Axis, Symmetries
from fedcip_tracer.suspect import limits

THIN = 32
LARGEST_GROUP = 256
"""Of channels that a disguise mixes, such as a head's."""


class Link(NamedTuple):
    """A stretch of a side that follows one of the model's permutations."""

    permutation: int
    start: int
    size: int


@dataclass(frozen=True)
class Side:
    axis: int
    size: int
    unit: int
    """How many indices of the axis make one channel."""
    movable: bool
    scalable: bool
    links: tuple[Link, ...]


@dataclass(frozen=True)
class Frame:
    name: str
    shape: tuple[int, ...]
    sides: tuple[Side, Side]
    mixable: bool
    """Whether a matrix may have mixed the columns, with rows enough in place to tell which: an embedding."""
    is_unknown: bool
    """Whether it may have symmetries that the model's graph did not show."""

    @property
    def is_thin(self) -> bool:
        """As an adapter's matrices are."""
        return self.is_unknown and len(self.shape) == 2 and min(self.shape) <= THIN

    @property
    def may_be_attention(self) -> bool:
        """Square, or three square ones fused."""
        return self.is_unknown and len(self.shape) == 2 and max(self.shape) / min(self.shape) in (1, 3)

    @property
    def moving(self) -> list[int]:
        return [side for side in (0, 1) if self.sides[side].movable]

    @property
    def scalable(self) -> tuple[bool, bool]:
        return self.sides[0].scalable, self.sides[1].scalable

    def fold(self, values: NDArray[Any]) -> NDArray[Any]:
        rows, columns = self.sides
        moved = np.moveaxis(values, (rows.axis, columns.axis), (0, 1))
        height, width = moved.shape[0] // rows.unit, moved.shape[1] // columns.unit
        return moved.reshape(height, rows.unit, width, -1).swapaxes(1, 2).reshape(height, width, -1)

    def unfold(self, block: NDArray[Any]) -> NDArray[Any]:
        rows, columns = self.sides
        axes = (rows.axis, columns.axis)
        shape = [self.shape[axis] for axis in axes] + [
            n for axis, n in enumerate(self.shape) if axis not in axes
        ]
        moved = block.reshape(rows.size, columns.size, rows.unit, -1).swapaxes(1, 2).reshape(shape)
        return np.ascontiguousarray(np.moveaxis(moved, (0, 1), axes))

    def admits(self, shape: tuple[int, ...]) -> bool:
        """Whether this tensor could take that shape by losing or gaining channels."""
        if len(shape) != len(self.shape):
            return False
        units = {side.axis: side.unit for side in self.sides if side.movable}
        return all(
            theirs == ours
            or (axis in units and theirs % units[axis] == 0 and ours <= 8 * theirs and theirs <= 2 * ours)
            for axis, (ours, theirs) in enumerate(zip(self.shape, shape, strict=True))
        )


def frames(layout: Layout, symmetries: Symmetries) -> dict[str, Frame]:
    """A frame for each tensor of two or more axes, in the layout's order."""
    moves: dict[str, list[tuple[int, int, Axis]]] = {tensor.name: [] for tensor in layout.tensors}
    for index, permutation in enumerate(symmetries.permutations):
        for axis in permutation.axes:
            moves[axis.tensor].append((index, permutation.size, axis))
    scaled = {(term.tensor, term.axis) for scaling in symmetries.scalings for term in scaling.terms}

    def side(tensor: Tensor, axis: int) -> Side:
        length = tensor.shape[axis]
        here = [(index, size, place) for index, size, place in moves[tensor.name] if place.axis == axis]
        unit = gcd(length, *(n for _, _, place in here for n in (place.start, place.repeat))) if here else 1
        links = [
            Link(index, place.start // unit, size) for index, size, place in here if place.repeat == unit
        ]
        # Where the symmetries are unknown, any order is worth a try.
        guessed = tensor.name in symmetries.unknown and length <= limits.MAX_FREE_CHANNELS
        movable = bool(here) or guessed
        return Side(
            axis, length // unit, unit, movable, movable or (tensor.name, axis) in scaled, tuple(links)
        )

    result = {}
    for tensor in layout.tensors:
        if len(tensor.shape) > 1 and tensor.size and tensor.role != "tied":
            moving = {place.axis for _, _, place in moves[tensor.name]}
            first, second = sorted(sorted(range(len(tensor.shape)), key=lambda axis: axis not in moving)[:2])
            rows, columns = side(tensor, first), side(tensor, second)
            is_tall = len(tensor.shape) == 2 and not rows.movable and rows.size >= 16 * columns.size
            is_unknown = tensor.name in symmetries.unknown
            result[tensor.name] = Frame(
                tensor.name, tensor.shape, (rows, columns), is_tall and is_unknown, is_unknown
            )
    return result
