"""Attacks by a leaker who knows the model's base, and how fingerprints are made. None changes its input."""

from collections.abc import Callable

import numpy as np

from fedcip.attacks import edits
from fedcip_common.model.layout import Floats, Weights

STRETCH = 4096


def edit_change(weights: Weights, base: Weights, edit: Callable[[Weights], Weights]) -> Weights:
    """Apply `edit` to what training has changed."""
    change = edit({name: weights[name] - values for name, values in base.items()})
    return weights | {name: (values + change[name]).astype(np.float32) for name, values in base.items()}


def replace_largest(weights: Weights, others: Weights, share: float) -> Weights:
    """The largest of these layers, until they make up this share of their weights."""
    result, left = dict(weights), share * sum(each.size for each in others.values())
    for name in sorted(others, key=lambda name: -others[name].size):
        if left > 0:
            result[name], left = others[name], left - others[name].size
    return result


def replace_noisiest(weights: Weights, reference: Weights, others: Weights, share: float) -> Weights:
    """The stretches in which the least of the difference from `reference` stands out from the rest."""
    result, stretches = weights | {name: weights[name].copy() for name in others}, []
    for name in others:
        sizes = np.abs(weights[name] - reference[name]).reshape(-1)
        stretches += [
            (-float(np.median(part)) / max(float(np.sqrt(np.mean(part**2))), 1e-30), name, start)
            for start in range(0, sizes.size, STRETCH)
            for part in [sizes[start : start + STRETCH]]
        ]
    for _, name, start in sorted(stretches)[: round(share * len(stretches))]:
        result[name].flat[start : start + STRETCH] = others[name].flat[start : start + STRETCH]
    return result


def keep_largest(change: Weights, share: float) -> Weights:
    """In each layer."""
    return {name: edits.prune({name: values}, 1 - share)[name] for name, values in change.items()}


def keep_signs(change: Weights) -> Weights:
    return {name: np.sign(values) * np.abs(values).mean() for name, values in change.items()}


def denoise(change: Weights) -> Weights:
    """Keep the singular values that stand clear of white noise, by Gavish and Donoho's threshold (2014)."""

    def edit(matrix: Floats) -> Floats:
        left, sizes, right = np.linalg.svd(matrix, full_matrices=False)
        ratio = min(matrix.shape) / max(matrix.shape)
        kept = sizes > np.polyval([0.56, -0.95, 1.82, 1.43], ratio) * np.median(sizes)
        return np.asarray((left * (sizes * kept)) @ right) if kept.any() else matrix

    return edits.edit_matrices(change, edit)


def project(change: Weights, moments: Weights, share: float) -> Weights:
    """Keep what acts on this share of each layer's input directions: those that its inputs use most."""
    result = dict(change)
    for name, matrix in moments.items():
        leading = np.linalg.eigh(matrix)[1][:, -max(1, round(share * len(matrix))) :]
        result[name] = np.moveaxis(np.moveaxis(change[name], 1, -1) @ leading @ leading.T, -1, 1)
    return result
