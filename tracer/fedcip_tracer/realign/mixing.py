"""Undoes invertible matrices that mix a layer's channels in groups, and puts the groups back in order.

Attention allows that within each head, and an adapter between its two matrices. The size of the groups is
read off the weights, so that no model's code is needed.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from fedcip_common.model.layout import Floats
from fedcip_tracer.realign.frame import LARGEST_GROUP, THIN
from fedcip_tracer.realign.scales import WORTHWHILE, Target
from fedcip_tracer.suspect import limits

PROBED_CHANNELS = 8
PROBED_COLUMNS = 128
MOST_UNEXPLAINED = 0.6
"""Of a channel, by the group that explains it best. Chance leaves about 1."""
ROUNDS = 6


def unmixed(target: Target, block: Floats, side: int) -> Floats | None:
    """None unless this side's channels were mixed. The other side must be in order, and may be rescaled."""
    rows, columns = block.shape[side], block.shape[1 - side]
    if not (1 < rows <= limits.MAX_FREE_CHANNELS and columns > min(THIN, 2 * rows) and block.any()):
        return None
    ours, theirs, visible = (_by_channel(each, side) for each in (target.values, block, target.visible))
    theirs = theirs / np.abs(theirs).max()
    unexplained, size = _group_size(ours, theirs)
    if target.scalable[1 - side]:
        rescaled = theirs * _column_factors(ours, theirs)
        if (better := _group_size(ours, rescaled))[0] < unexplained / 4:
            theirs, (unexplained, size) = rescaled, better
    if size == 1 or unexplained > MOST_UNEXPLAINED:
        return None

    groups, mixed = (each.reshape(-1, size, columns) for each in (ours, theirs))
    whole = np.asarray(visible.reshape(groups.shape).all(1))
    overlaps = np.square(_bases(groups).reshape(ours.shape) @ _bases(mixed).reshape(theirs.shape).T)
    found = linear_sum_assignment(overlaps.reshape(len(groups), size, -1, size).sum((1, 3)), maximize=True)[1]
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


def _by_channel(block: NDArray[Any], side: int) -> NDArray[Any]:
    return np.ascontiguousarray(block[:, :, 0].swapaxes(0, side))


def _ratio(above: Floats, below: Floats) -> Floats:
    return np.divide(above, below, out=np.ones_like(above), where=np.abs(below) > 1e-6 * above + 1e-30)


def _column_factors(ours: Floats, theirs: Floats) -> Floats:
    """Mixing leaves each column about as long as the others, and its angles to them about as they were."""
    lengths = [np.sqrt(np.einsum("ij,ij->j", each, each)) for each in (ours, theirs)]
    leading = np.argsort(-lengths[0])[:PROBED_COLUMNS]
    angles = (ours.T @ ours[:, leading]) * (theirs.T @ theirs[:, leading])
    signs = np.sign(angles[:, 0])
    angles[leading, np.arange(leading.size)] = 0  # Or a wrong sign would confirm itself.
    for _ in range(ROUNDS):
        signs = np.copysign(np.float32(1), angles @ signs[leading])
    return np.asarray(signs * _ratio(lengths[0], lengths[1]))


def _bases(groups: Floats) -> Floats:
    """Orthonormal rows that span each group's, with zeros for those that it lacks."""
    energies, directions = np.linalg.eigh((groups @ groups.swapaxes(1, 2)).astype(np.float64))
    lengths = np.sqrt(np.where(energies > 1e-6 * energies[:, -1:] + 1e-60, energies, np.inf))
    return np.asarray((directions / lengths[:, None]).swapaxes(1, 2).astype(np.float32) @ groups)


def _group_size(ours: Floats, theirs: Floats) -> tuple[float, int]:
    """What is left unexplained of a few of their channels, by the smallest groups that explain them well."""
    live = theirs[theirs.any(1)]
    probes = live[:: -(-len(live) // PROBED_CHANNELS)]
    probes = probes / np.maximum(np.linalg.norm(probes, axis=1, keepdims=True), np.float32(1e-30))
    rows, columns = ours.shape
    products, unexplained = (ours @ probes.T).astype(np.float64), {}
    # An adapter's few channels are so alike that a smaller group could pass for the right one.
    for size in [rows] if rows <= min(THIN, columns // 2) else range(1, min(LARGEST_GROUP, columns // 2) + 1):
        if rows % size == 0:
            groups, parts = ours.reshape(-1, size, columns), products.reshape(-1, size, len(probes))
            grams = (groups @ groups.swapaxes(1, 2)).astype(np.float64)
            grams += (1e-7 * grams.max() + 1e-60) * np.eye(size)
            explained = (parts * np.linalg.solve(grams, parts)).sum(1).max(0)
            unexplained[size] = max(float(np.median(1 - explained)), 1e-6) / (1 - size / columns)
    enough = 2 * min(unexplained.values(), default=1)
    return next(((left, size) for size, left in unexplained.items() if left <= enough), (1.0, 1))
