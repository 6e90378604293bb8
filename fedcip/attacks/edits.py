"""Attacks that change weights without any data. Each returns a new state and leaves its input alone."""

from collections.abc import Callable, Sequence

import numpy as np

from fedcip_common.model.layout import Floats, Integers, Layout, Weights
from fedcip_common.watermark.fingerprints import rms


def edit_matrices(weights: Weights, edit: Callable[[Floats], Floats]) -> Weights:
    """Apply `edit` to each weight matrix and convolution, with one row to an output channel."""
    return {
        name: edit(values.reshape(len(values), -1)).astype(np.float32).reshape(values.shape)
        if values.ndim >= 2
        else values
        for name, values in weights.items()
    }


def prune(weights: Weights, share: float) -> Weights:
    """Zero the smallest weights of the whole model."""
    sizes = np.abs(np.concatenate([values.reshape(-1) for values in weights.values() if values.ndim >= 2]))
    threshold = np.quantile(sizes, share)
    return edit_matrices(weights, lambda matrix: matrix * (np.abs(matrix) > threshold))


def quantise(weights: Weights, bits: int) -> Weights:
    """Round each output channel to 2**bits levels between its extremes."""

    def edit(matrix: Floats) -> Floats:
        low = matrix.min(1, keepdims=True)
        step = np.maximum(np.ptp(matrix, axis=1, keepdims=True), 1e-20) / (2**bits - 1)
        return np.asarray(low + step * np.rint((matrix - low) / step))

    return edit_matrices(weights, edit)


def add_noise(weights: Weights, strength: float, rng: np.random.Generator) -> Weights:
    """Gaussian, at `strength` times each layer's RMS."""
    return edit_matrices(
        weights,
        lambda matrix: matrix + strength * rms(matrix) * rng.standard_normal(matrix.shape, np.float32),
    )


def cut_rank(weights: Weights, rank: int) -> Weights:
    def edit(matrix: Floats) -> Floats:
        if min(matrix.shape) <= rank:
            return matrix
        left, sizes, right = np.linalg.svd(matrix, full_matrices=False)
        return np.asarray((left[:, :rank] * sizes[:rank]) @ right[:rank])

    return edit_matrices(weights, edit)


def average(copies: Sequence[Weights]) -> Weights:
    return {name: np.mean([copy[name] for copy in copies], axis=0) for name in copies[0]}


def splice(copies: Sequence[Weights], rng: np.random.Generator) -> Weights:
    """Take each weight from one of the copies, at random."""
    result = {name: values.copy() for name, values in copies[0].items()}
    for name, values in result.items():
        source = rng.integers(len(copies), size=values.shape)
        for index, copy in enumerate(copies):
            np.copyto(values, copy[name], where=source == index)
    return result


def erase_marks(weights: Weights, layout: Layout, positions: Integers, rng: np.random.Generator) -> Weights:
    """Give the marked weights random signs. An insider finds them by comparing models that it held."""
    result = {name: values.copy() for name, values in weights.items()}
    for tensor, _, indices in layout.locate(positions):
        result[tensor.name].flat[indices] *= rng.choice([-1, 1], indices.size)
    return result
