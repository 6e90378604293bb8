"""Fits the signs and scales of a block's channels, once they are in the right order."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fedcip_common.model.layout import Floats
from fedcip_common.model.symmetry import Axis

Table = NDArray[np.float64]
Factors = tuple[Floats, Floats]

ROUNDS = 8
LARGEST_NOISE = 0.25
"""The most noise that a fit assumes, as a share of the mean square of the owner's weights."""
WORTHWHILE = 0.9
"""A change to a suspect must leave less than this share of its difference from the owner's copy."""
CLOSE = 1.5
SIDES = (Axis(tensor="", axis=0), Axis(tensor="", axis=1))


def scaled(block: Floats, factors: Factors) -> Floats:
    return SIDES[1].scaled(SIDES[0].scaled(block, factors[0]), factors[1])


def products(first: Floats, second: Floats) -> Table:
    """The inner products over the taps, by row and column."""
    return np.einsum("ijk,ijk->ij", first, second).astype(np.float64)


def ratio(above: Table, below: Table, default: float = 0.0) -> Table:
    return np.divide(
        above, below, out=np.full(above.shape, default, np.float64), where=(below > 0) & (above != 0)
    )


def balance(energy: Table, wanted: Table, scalable: tuple[bool, bool]) -> tuple[Table, Table]:
    """Sinkhorn's iteration: the factors that give the rows and columns of `energy` the sums of `wanted`."""
    rows, columns = np.ones(energy.shape[0]), np.ones(energy.shape[1])
    rows *= ratio(wanted.sum(keepdims=True), energy.sum(keepdims=True), 1).item()
    row_sums, column_sums = wanted.sum(1), wanted.sum(0)
    for _ in range(ROUNDS):
        if scalable[0]:
            rows = ratio(row_sums, energy @ columns)
        if scalable[1]:
            columns = ratio(column_sums, rows @ energy)
    return np.sqrt(rows), np.sqrt(columns)


@dataclass(frozen=True)
class Target:
    """A block of the owner's copy, zero wherever it is not visible."""

    values: Floats
    visible: NDArray[np.bool_]
    scalable: tuple[bool, bool]
    noise: float = 0.0
    """The RMS by which an untouched copy differs from it."""

    @cached_property
    def energy(self) -> Table:
        return products(self.values, self.values)

    def fit(self, block: Floats) -> Factors:
        """The factors for the rows and columns that bring `block` to the owner's copy.

        A regression would blow up a channel that hardly agrees. So each channel is given the energy that it
        should have: that of the owner's weights plus the layer's noise. Zeros were pruned, and say nothing.
        """
        block = block * self.visible
        kept = block != 0
        counts = np.einsum("ijk->ij", kept, dtype=np.float32).astype(np.float64)
        ours, theirs = products(self.values, self.values * kept), products(block, block)
        shared = products(block, self.values)
        mean_square = ours.sum() / max(counts.sum(), 1)

        noise = 0.0
        for _ in range(3):
            rows, columns = balance(theirs, ours + noise * mean_square * counts, self.scalable)
            row_signs, column_signs = self._signs(shared * rows[:, None] * columns)
            rows, columns = rows * row_signs, columns * column_signs
            explained = (rows @ shared @ columns) ** 2
            total = (rows**2 @ theirs @ columns**2) * ours.sum()
            noise = float(np.clip(total / explained - 1, 0, LARGEST_NOISE)) if explained else 0.0
        return rows.astype(np.float32), columns.astype(np.float32)

    def rescaled(self, block: Floats) -> Floats:
        return scaled(block, self.fit(block))

    def plainly_rescaled(self, block: Floats, factors: Factors) -> Floats:
        """By one factor, if that will do. A factor for each channel also fits what training changed there."""
        fitted, kept = scaled(block, factors), self.values * (block != 0)
        plain = block * np.float32(np.vdot(kept, kept) / (np.vdot(block, kept) or 1))
        return fitted if self.prefers(fitted, plain) else plain

    def unmixed(self, block: Floats) -> Floats:
        """Undoes any invertible matrix on the columns. The noise is the suspect's, so it is regressed."""
        whole = self.visible.all((1, 2))
        ours, theirs = (values.reshape(len(values), -1) for values in (self.values, block))
        mixing = np.linalg.lstsq(ours[whole], theirs[whole])[0]
        mixing /= np.abs(mixing).max() or 1
        return self.rescaled((theirs @ np.linalg.pinv(mixing, 1e-5)).astype(np.float32).reshape(block.shape))

    def _signs(self, shared: Table) -> tuple[Table, Table]:
        rows, columns = np.ones(shared.shape[0]), np.ones(shared.shape[1])
        if all(self.scalable):  # With both unknown, the power method finds a start.
            columns = shared[np.abs(shared).sum(1).argmax()] + 1e-3 * np.abs(shared).mean()
            for _ in range(ROUNDS):
                columns = np.sign(shared @ columns) @ shared
        for _ in range(2):
            if self.scalable[0]:
                rows = np.copysign(1, shared @ columns)
            if self.scalable[1]:
                columns = np.copysign(1, rows @ shared)
        return (rows if rows @ shared @ columns >= 0 else -rows), columns

    def _distance(self, block: Floats) -> float:
        """The squared difference from the owner's copy, over the visible weights that were not pruned."""
        difference = (block - self.values) * (self.visible & (block != 0))
        return float(products(difference, difference).sum())

    def is_close(self, block: Floats) -> bool:
        """Whether there is nothing to undo."""
        difference = ((block - self.values) * self.visible).reshape(-1)
        return bool(difference @ difference <= (CLOSE * self.noise) ** 2 * difference.size)

    def correlation(self, block: Floats) -> float:
        block = block * self.visible
        size = np.sqrt(products(block, block).sum() * self.energy.sum())
        return float(products(block, self.values).sum() / size) if size else 0.0

    def prefers(self, changed: Floats, found: Floats) -> bool:
        """The distance alone would favour a decoy that is all but empty."""
        is_nearer = self._distance(changed) < WORTHWHILE * self._distance(found)
        return is_nearer or self.correlation(found) < WORTHWHILE * self.correlation(changed)

    def is_in_order(self, block: Floats, sides: list[int]) -> bool:
        """Whether all channels of these sides agree with the owner's about equally well."""
        typical = self.correlation(block)
        seen = block * self.visible
        shared, theirs = products(seen, self.values), products(seen, seen)
        for side in sides:
            size = np.sqrt(theirs.sum(1 - side) * self.energy.sum(1 - side))
            astray = shared.sum(1 - side) < 2 / 3 * typical * size
            if size[astray].sum() > 0.002 * size.sum():
                return False
        return typical >= 0.4
