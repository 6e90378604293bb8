"""What is left of a suspect when a reference is taken away, weighted so that a fingerprint shows best.

Nothing here sees a pattern or a key. So whatever is done to a residual, it stays independent of every pattern
that neither the suspect nor the references were made from, and the bound on an innocent's score holds.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedcip_common.model.layout import Floats, Weights
from fedcip_common.watermark.fingerprints import TRAINING_STRENGTH, rms

Mask = NDArray[np.bool_]
OUTLIER = 3.0
"""In standard deviations. Fine-tuning moves a few weights far, and they should not drown the rest."""
RANK_TOLERANCE = 0.01
"""A singular value below this share of their RMS is rounding."""
LARGEST_RANK = 2048


@dataclass(frozen=True)
class Residual:
    values: Weights
    subtracts_owners_copy: bool
    """The owner's copy has learnt from training deliveries, so subtracting it could plant their patterns."""


def residuals(
    view: Weights, initial: Weights, owners_copy: Weights | None, marked: Mapping[str, Mask]
) -> Iterator[Residual]:
    """One residual for each reference on the fixed menu."""
    visible = {name: ~marked[name] & (values != 0) for name, values in view.items()}

    def weighted(references: Mapping[str, Floats | None]) -> Weights:
        return {name: _weighted(view[name], each, visible[name]) for name, each in references.items()}

    yield Residual(weighted(dict.fromkeys(view)), False)
    yield Residual(weighted({name: initial[name] for name in view}), False)
    if owners_copy is None:
        return
    yield Residual(weighted({name: owners_copy[name] for name in view}), True)
    for base in ({name: np.zeros_like(values) for name, values in view.items()}, initial):
        cut, projected = {}, {}
        for name, values in view.items():
            if rank := _low_rank(values - base[name]):
                cut[name], projected[name] = _low_rank_references(values, base[name], owners_copy[name], rank)
        if cut:
            yield Residual(weighted(cut), True)
            yield Residual(weighted(projected), False)


def _weighted(values: Floats, reference: Floats | None, visible: Mask) -> Floats:
    """Divide by the variance of each weight's row and column: where little moved, the pattern is plain."""
    shape, rows = values.shape, len(values)
    values, seen = (values * visible).reshape(rows, -1), visible.reshape(rows, -1)
    scale = rms(values)
    if not scale:
        return np.zeros(shape, np.float32)
    rest = values / np.float32(scale)
    if reference is not None and (size := rms(reference)):
        unit = reference.reshape(rows, -1) * seen / np.float32(size)
        rest -= unit * (np.vdot(rest, unit) / max(np.vdot(unit, unit), np.float32(1e-12)))
    squares = np.square(rest)
    by_row = squares.sum(1) / np.maximum(seen.sum(1), 1)
    by_column = squares.sum(0) / np.maximum(seen.sum(0), 1)
    variance = np.outer(
        by_row.astype(np.float32), (by_column / max(by_column.mean(), 1e-12)).astype(np.float32)
    )
    variance += np.float32(TRAINING_STRENGTH**2)
    limit = np.float32(OUTLIER) * np.sqrt(variance)
    result: Floats = (np.clip(rest, -limit, limit) / variance).reshape(shape)
    return result


def _low_rank(values: Floats) -> int:
    """The rank of a matrix whose rank was cut, and otherwise 0."""
    matrix = values.reshape(len(values), -1)
    if min(matrix.shape) > LARGEST_RANK or not (size := rms(matrix)):
        return 0
    tall = (matrix.T if len(matrix) < matrix.shape[1] else matrix) / np.float32(size)
    energies = np.linalg.eigvalsh((tall.T @ tall).astype(np.float64))
    rank = int((energies > RANK_TOLERANCE**2 * energies.mean()).sum())
    return rank if rank <= 0.9 * energies.size else 0


def _low_rank_references(
    values: Floats, base: Floats, owners_copy: Floats, rank: int
) -> tuple[Floats, Floats]:
    """The owner's change from `base` cut to this rank, and the suspect's own change as far as it lies
    along the owner's leading directions. The second suits a model of another round, or an average."""
    rows = len(values)
    left, sizes, right = np.linalg.svd((owners_copy - base).reshape(rows, -1), full_matrices=False)
    cut = (left[:, :rank] * sizes[:rank]) @ right[:rank]
    leading = min(3 * rank, (sizes.size + rank) // 2)
    left, right = left[:, :leading], right[:leading]
    projected = left @ (left.T @ (values - base).reshape(rows, -1) @ right.T) @ right
    return base + cut.reshape(values.shape), base + projected.reshape(values.shape)
