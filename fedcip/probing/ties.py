"""Finds legal inputs on which the surrogate's two best answers nearly tie. There a fingerprint decides."""

import numpy as np

from fedcip.probing.inputs import Batch, Images, Rows, Space, Texts
from fedcip.probing.surrogate import Surrogate
from fedcip_common.model.layout import Floats

STEPS, SPARE = 10, 16
DITHER = 0.6
"""As a share of how far the suspect's margins lie from the surrogate's, which exact ties would not show."""
TOLERANCE = 0.3
POOL = 16
"""Where there is no path between two inputs, a probe is the best of so many."""


def find_ties(
    surrogate: Surrogate, space: Space, count: int, width: float, rng: np.random.Generator
) -> Batch:
    """The nearest first. `width` is how far the suspect's margins are thought to lie from the surrogate's."""
    pool = space.draw(count * (POOL if isinstance(space, Texts) else 1) + SPARE, rng)
    classes, gaps = _best(surrogate, pool)
    if isinstance(space, Images) and len(set(classes)) == 1:  # Many a model gives all noise one class.
        pool = np.concatenate([pool, rng.permutation(space.samples)[: len(pool)]])
        classes, gaps = _best(surrogate, pool)
    if isinstance(space, Texts) or len(set(classes)) == 1:
        return pool[np.argsort(gaps)]
    starts = rng.permutation(count + SPARE)[: count + count // 4 * isinstance(space, Rows)]
    ends = np.array([rng.choice(np.flatnonzero(classes != each)) for each in classes[starts]])
    targets = rng.uniform(-DITHER, DITHER, len(starts)) * width

    def misses(batch: Batch, rows: Batch) -> Floats:
        return np.asarray(_margins(surrogate, batch, classes[starts[rows]]) - targets[rows])

    # Regula falsi, in the Illinois form. Each row has the two ends of its bracket, the newer one last.
    shares = np.tile([0.0, 1.0], (len(starts), 1))
    values = np.stack([gaps[starts], -gaps[ends] - gaps.mean()], 1)
    ties, left = pool[starts], np.abs(gaps[starts] - targets)
    for _ in range(STEPS):
        if not (rows := np.flatnonzero(left > TOLERANCE * width)).size:
            break
        (old, new), (at_old, at_new) = shares[rows].T, values[rows].T
        share = new + (old - new) * (at_new / (at_new - at_old + 1e-30)).clip(0.02, 0.98)
        batch = space.between(pool[starts[rows]], pool[ends[rows]], share)
        miss = misses(batch, rows)
        crossed, better = miss * at_new < 0, np.abs(miss) < left[rows]
        shares[rows] = np.stack([np.where(crossed, new, old), share], 1)
        values[rows] = np.stack([np.where(crossed, at_new, at_old / 2), miss], 1)
        ties[rows[better]], left[rows[better]] = batch[better], np.abs(miss[better])
    return ties[np.argsort(left)]


def _best(surrogate: Surrogate, batch: Batch) -> tuple[Batch, Floats]:
    """Each input's class, and its lead over the next."""
    parts = [
        (each.argmax(1), np.diff(np.partition(each, -2)[:, -2:])[:, 0]) for each in surrogate.logits(batch)
    ]
    classes, gaps = map(np.concatenate, zip(*parts, strict=True))
    return classes, gaps


def _margins(surrogate: Surrogate, batch: Batch, classes: Batch) -> Floats:
    logits, rows = surrogate.all_logits(batch), np.arange(len(batch))
    own = logits[rows, classes]
    logits[rows, classes] = -np.inf
    return np.asarray(own - logits.max(1))
