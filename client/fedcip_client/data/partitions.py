"""Splits one data set among the clients of an experiment. Every sample goes to exactly one client."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcip_common.config.models import Share
from fedcip_common.errors import InputError
from fedcip_common.model.layout import Integers

FEWEST_LABELS, MOST_LABELS = 2, 5


def owners(labels: NDArray[Any], share: Share, seed: int) -> Integers:
    """For each sample, the index of its client."""
    if len(labels) < share.of:
        raise InputError(f"{len(labels):,} training samples cannot be split among {share.of:,} clients.")
    rng = np.random.default_rng([seed, 1])
    if share.partition == "iid":
        return rng.permutation(len(labels)) % share.of

    if labels.dtype.kind == "f":  # In a regression, the tenths of the range stand in for classes.
        labels = np.argsort(np.argsort(labels[:, 0])) * 10 // len(labels)
    classes = np.unique(labels)
    if share.partition == "dirichlet":
        weights = rng.dirichlet(np.full(share.of, share.concentration), classes.size)
    else:
        weights = _few_labels(classes.size, share.of, rng)
    result = np.empty(len(labels), np.int64)
    for label, row in zip(classes, weights, strict=True):
        members = rng.permutation(np.flatnonzero(labels == label))
        result[members] = np.searchsorted(
            np.cumsum(row / row.sum()), (np.arange(members.size) + 0.5) / members.size
        )
    for client in np.flatnonzero(
        np.bincount(result, minlength=share.of) == 0
    ):  # Nobody is left with nothing.
        result[np.argmax(result == np.bincount(result).argmax())] = client
    return result


def _few_labels(classes: int, clients: int, rng: np.random.Generator) -> np.ndarray:
    """Deal labels round a shuffled circle, so that each is held by someone."""
    if classes > MOST_LABELS * clients:
        raise InputError(f"{clients} clients with {MOST_LABELS} labels each cannot cover {classes} classes.")
    fewest = max(FEWEST_LABELS, -(-classes // clients))
    counts = np.minimum(rng.integers(fewest, MOST_LABELS, clients, endpoint=True), classes)
    weights = np.zeros((classes, clients))
    weights[
        rng.permutation(classes)[np.arange(counts.sum()) % classes], np.arange(clients).repeat(counts)
    ] = 1
    return weights
