"""Undoes invertible matrices that mix a layer's channels in groups, and puts the groups back in order.

Attention allows that within each head, and an adapter between its two matrices. The size of the groups is
read off the weights, so that no model's code is needed.
"""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from fedcip_common.model.layout import Floats, Integers
from fedcip_tracer.realign.frame import LARGEST_GROUP, THIN
from fedcip_tracer.realign.scales import WORTHWHILE, Target
from fedcip_tracer.suspect import limits

PROBED_CHANNELS = 8
PROBED_COLUMNS = 128
MOST_UNEXPLAINED = 0.6
"""Of a channel, by the group that explains it best. Chance leaves about 1."""
ROUNDS = 6


class Unmixer:
    """For one side of a layer. What it works out of the owner's serves every tensor that is tried."""

    def __init__(self, target: Target, side: int) -> None:
        self._target, self._side = target, side

    def unmixed(self, block: Floats) -> Floats | None:
        """None unless this side's channels were mixed. The other must be in order, and may be rescaled."""
        target, side = self._target, self._side
        rows, columns = block.shape[side], block.shape[1 - side]
        if not (1 < rows <= limits.MAX_FREE_CHANNELS and columns > min(THIN, 2 * rows) and block.any()):
            return None
        ours, theirs = self._ours, _by_channel(block, side) / np.abs(block).max()
        unexplained, size = self._group_size(theirs)
        if target.scalable[1 - side]:
            rescaled = theirs * self._column_factors(theirs)
            if (better := self._group_size(rescaled))[0] < unexplained / 4:
                theirs, (unexplained, size) = rescaled, better
        if size == 1 or unexplained > MOST_UNEXPLAINED:
            return None

        groups, mixed = (each.reshape(-1, size, columns) for each in (ours, theirs))
        whole = np.asarray(_by_channel(target.visible, side).reshape(groups.shape).all(1))
        overlaps = np.square(_bases(groups).reshape(ours.shape) @ _bases(mixed).reshape(theirs.shape).T)
        found = linear_sum_assignment(
            overlaps.reshape(len(groups), size, -1, size).sum((1, 3)), maximize=True
        )[1]
        mixed, known = mixed[found], groups * whole[:, None]
        fitting = np.linalg.pinv(known)
        for _ in range(ROUNDS):
            # The noise is the suspect's, so it is regressed on the owner's. No marked column has a say.
            restored = np.linalg.pinv(mixed @ fitting, 1e-4) @ mixed
            factors = _ratio(np.square(known).sum((0, 1)), (known * restored).sum((0, 1)))
            before, after = (
                np.square((each - known) * whole[:, None]).sum() for each in (restored, restored * factors)
            )
            if not target.scalable[1 - side] or after > WORTHWHILE * (1 - 2 / rows) * before:
                break
            mixed = mixed * factors
        return np.ascontiguousarray(restored.reshape(ours.shape).swapaxes(0, side)[:, :, None], np.float32)

    @cached_property
    def _ours(self) -> Floats:
        return _by_channel(self._target.values, self._side)

    @cached_property
    def _inverse_grams(self) -> dict[int, NDArray[np.float64]]:
        """Of the owner's groups, for each size that they may have."""
        (rows, columns), inverses = self._ours.shape, {}
        # An adapter's few channels are so alike that a smaller group could pass for the right one.
        sizes = [rows] if rows <= min(THIN, columns // 2) else range(1, min(LARGEST_GROUP, columns // 2) + 1)
        for size in (each for each in sizes if rows % each == 0):
            groups = self._ours.reshape(-1, size, columns)
            grams = (groups @ groups.swapaxes(1, 2)).astype(np.float64)
            inverses[size] = np.linalg.inv(grams + (1e-7 * grams.max() + 1e-60) * np.eye(size))
        return inverses

    def _group_size(self, theirs: Floats) -> tuple[float, int]:
        """What is left unexplained of a few of their channels, by the smallest groups that do that well."""
        live = np.flatnonzero(theirs.any(1))
        probes = theirs[live[:: -(-len(live) // PROBED_CHANNELS)]]
        probes /= np.maximum(np.linalg.norm(probes, axis=1, keepdims=True), np.float32(1e-30))
        products, unexplained = (self._ours @ probes.T).astype(np.float64), {}
        for size, inverses in self._inverse_grams.items():
            parts = products.reshape(-1, size, len(probes))
            explained = (parts * (inverses @ parts)).sum(1).max(0)
            unexplained[size] = max(float(np.median(1 - explained)), 1e-6) / (1 - size / theirs.shape[1])
        enough = 2 * min(unexplained.values(), default=1)
        return next(((left, size) for size, left in unexplained.items() if left <= enough), (1.0, 1))

    @cached_property
    def _columns(self) -> tuple[Floats, Integers, Floats]:
        """The lengths of the owner's, the longest few, and the products of all with those."""
        leading = np.argsort(-(lengths := _column_lengths(self._ours)))[:PROBED_COLUMNS]
        return lengths, leading, self._ours.T @ self._ours[:, leading]

    def _column_factors(self, theirs: Floats) -> Floats:
        """Mixing leaves each column about as long as the others, and its angles to them much as they were."""
        lengths, leading, products = self._columns
        angles = products * (theirs.T @ theirs[:, leading])
        signs = np.sign(angles[:, 0])
        angles[leading, np.arange(leading.size)] = 0  # Or a wrong sign would confirm itself.
        for _ in range(ROUNDS):
            signs = np.copysign(np.float32(1), angles @ signs[leading])
        return np.asarray(signs * _ratio(lengths, _column_lengths(theirs)))


def _by_channel(block: NDArray[Any], side: int) -> NDArray[Any]:
    return np.ascontiguousarray(block[:, :, 0].swapaxes(0, side))


def _ratio(above: Floats, below: Floats) -> Floats:
    return np.divide(above, below, out=np.ones_like(above), where=np.abs(below) > 1e-6 * above + 1e-30)


def _column_lengths(values: Floats) -> Floats:
    return np.asarray(np.sqrt(np.einsum("ij,ij->j", values, values)))


def _bases(groups: Floats) -> Floats:
    """Orthonormal rows that span each group's, with zeros for those that it lacks."""
    energies, directions = np.linalg.eigh((groups @ groups.swapaxes(1, 2)).astype(np.float64))
    lengths = np.sqrt(np.where(energies > 1e-6 * energies[:, -1:] + 1e-60, energies, np.inf))
    return np.asarray((directions / lengths[:, None]).swapaxes(1, 2).astype(np.float32) @ groups)
