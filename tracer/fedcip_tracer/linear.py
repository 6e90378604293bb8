"""The linear algebra of residuals: fitting references, evening out noise, and noticing a cut rank."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedcip_common.model.layout import Floats
from fedcip_common.watermark.fingerprints import rms

Mask = NDArray[np.bool_]
OUTLIER = 3.0
"""In standard deviations. Fine-tuning moves a few weights far, and they should not drown the rest."""
RANK_TOLERANCE = 0.01
"""A singular value below this share of their RMS is rounding."""
RANK_SAMPLE = 256
"""A low rank is looked for in so many rows and columns."""
LARGEST_SIDE = 2048
"""Of a matrix that is whitened or factorised."""


def unexplained(values: Floats, references: list[Floats], visible: Mask) -> tuple[Floats, list[float]]:
    """What the references do not explain of the visible values, and how much of each is in them."""
    columns, rest = np.stack(references).reshape(len(references), -1), (values * visible).reshape(-1)
    columns *= visible.reshape(-1)
    gram = np.array([[np.vdot(one, other) for other in columns] for one in columns], np.float64)
    lengths = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    inverse = np.linalg.pinv(gram / np.outer(lengths, lengths), 1e-5) / np.outer(lengths, lengths)
    shares = np.zeros(len(references))
    for _ in range(2):  # The second time takes out the first one's rounding, which a faint pattern is under.
        shares += (more := inverse @ (columns @ rest))
        rest -= more.astype(np.float32) @ columns
    return rest.reshape(values.shape), shares.tolist()


def beyond_the_first(values: Floats, references: Floats, counts: Sequence[int]) -> Floats:
    """For each count, what so many of the references leave unexplained."""
    rows = np.vstack([references.reshape(len(references), -1), values.reshape(1, -1)], dtype=np.float64)
    gram, factors = rows @ rows.T, np.zeros((len(counts), len(rows)))
    for each, count in zip(factors, counts, strict=True):
        each[:count], each[-1] = -np.linalg.lstsq(gram[:count, :count], gram[:count, -1])[0], 1
    return (factors @ rows).astype(np.float32).reshape(-1, *values.shape)


def weighted(rest: Floats, visible: Mask, signal: float, whiten: bool = True) -> Floats:
    """Where little else moved, a pattern is plain: in some rows and columns, and in some directions."""
    if not (signal and (size := rms(rest))):
        return np.zeros(rest.size, np.float32)
    rest, signal = rest / np.float32(size), min(signal / size, 1e6)
    by_row, by_column = (
        np.einsum(f"ij,ij->{side}", rest, rest) / np.maximum(np.count_nonzero(visible, axis), 1)
        for side, axis in (("i", 1), ("j", 0))
    )
    precision = np.outer(by_row.astype(np.float32), (by_column / by_column.mean()).astype(np.float32))
    precision += np.float32(signal**2 + 1e-12)
    np.reciprocal(np.sqrt(precision, out=precision), out=precision)
    rest *= precision
    rest.clip(-OUTLIER, OUTLIER, out=rest)
    if whiten:
        rest = _whitened(rest, (signal * rms(precision)) ** 2)
    rest *= precision
    rest *= visible
    return rest.reshape(-1) * np.float32(signal)


def _whitened(rest: Floats, floor: float) -> Floats:
    """Training moves a layer in few directions. The nearer to square it is, the less can be told of them."""
    short, long = sorted(rest.shape)
    if not 1 < short <= LARGEST_SIDE:
        return rest
    is_wide = len(rest) == short
    covariance = (rest @ rest.T if is_wide else rest.T @ rest) / np.float32(long)
    covariance[np.diag_indices(short)] += max(floor, 0.5 * short / long, 1e-3)
    inverse = np.linalg.inv(covariance)
    return np.asarray(inverse @ rest if is_wide else rest @ inverse)


def low_rank_spaces(matrix: Floats) -> tuple[Floats, Floats] | None:
    """Orthonormal bases of its columns and of its rows, if its rank was cut."""
    sample = matrix[tuple(slice(None, None, max(1, side // RANK_SAMPLE)) for side in matrix.shape)]
    if min(matrix.shape) > LARGEST_SIDE or not sample.any():
        return None
    tall = (sample.T if len(sample) < sample.shape[1] else sample) / np.float32(rms(sample))
    energies = np.linalg.eigvalsh((tall.T @ tall).astype(np.float64))
    rank = int((energies > RANK_TOLERANCE**2 * energies.mean()).sum())
    return leading(matrix, rank) if rank <= 0.9 * energies.size else None


class RowMix:
    """A matrix as a mix of a reference's rows, or of its columns if it is tall, and a rest beside them."""

    def __init__(self, values: Floats, reference: Floats) -> None:
        self._is_tall = len(values) > values.shape[1]
        wide = self._turned(reference)
        left, self._rows = leading(wide, min(len(wide), wide.shape[1] // 2))
        lengths = np.einsum("ik,ik->k", left, wide @ self._rows)
        is_there = lengths > RANK_TOLERANCE * rms(lengths)
        inverse = np.divide(1, lengths, where=is_there, out=np.zeros_like(lengths))
        self._mix = (self._turned(values) @ self._rows * inverse) @ left.T
        self.rest = self._turned(self._beside(values))

    def rest_of_mixed(self, matrix: Floats) -> Floats:
        return self._turned(self._mix @ self._beside(matrix))

    def unmixed(self, rest: Floats) -> Floats:
        """By the mix's transpose, which matches a pattern that went through the mix."""
        return self._turned(self._mix.T @ self._turned(rest))

    def _beside(self, matrix: Floats) -> Floats:
        wide = self._turned(matrix)
        return np.asarray(wide - (wide @ self._rows) @ self._rows.T)

    def _turned(self, matrix: Floats) -> Floats:
        return np.ascontiguousarray(matrix.T) if self._is_tall else matrix


def leading(matrix: Floats, count: int) -> tuple[Floats, Floats]:
    """Singular vectors as columns, left and right."""
    if len(matrix) > matrix.shape[1]:
        return leading(matrix.T, count)[::-1]
    left = np.linalg.eigh((matrix @ matrix.T).astype(np.float64))[1][:, -count:].astype(np.float32)
    right = matrix.T @ left
    return left, right / np.maximum(np.linalg.norm(right, axis=0), np.float32(1e-30))
