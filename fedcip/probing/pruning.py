"""A surrogate for a suspect that was pruned by magnitude.

Pruning moves margins far more than a fingerprint does. But it also magnifies the fingerprint, which decides
whether a weight at the threshold stays. To read that, the share pruned must be guessed exactly.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch.nn.functional import hardshrink

from fedcip.probing.inputs import Batch
from fedcip.probing.surrogate import Surrogate
from fedcip_common.model.layout import Integers

SHARES = np.arange(1, 20) / 20
LEFT_WRONG = 2 / 3
"""Pruning is assumed if a guess gets fewer answers wrong than this share of those without it."""
_EVEN = np.linspace(-1, 1, 16)
OFFSETS = (_EVEN / _EVEN.std()).tolist()
"""They stand for a pattern's uniform values."""

Thresholds = Mapping[str, float]


def pruned_like(surrogate: Surrogate, probes: Batch, answered: Integers) -> Surrogate | None:
    """None if no pruning explains the answers, which are given as outputs."""
    weights, trial = surrogate.matrices(), surrogate.copy()

    def wrong(thresholds: Thresholds) -> int:
        for name, matrix in trial.matrices().items():
            matrix.copy_(hardshrink(weights[name], thresholds.get(name, 0)))
        return int((np.concatenate([each.argmax(1) for each in trial.logits(probes)]) != answered).sum())

    best = min(_guesses(surrogate), key=wrong)
    return _expected(surrogate, best) if wrong(best) < LEFT_WRONG * wrong({}) else None


def _guesses(surrogate: Surrogate) -> Iterator[Thresholds]:
    """Each share of the whole model, and of every layer. A pattern makes the weights a little larger."""
    sizes = {}
    for name, matrix in surrogate.matrices().items():
        pattern = np.resize(np.array(OFFSETS, np.float32), matrix.numel()) * float(
            surrogate.strengths.get(name, 0)
        )
        sizes[name] = np.abs(matrix.flatten().cpu().numpy() + pattern)
    for threshold in np.quantile(np.concatenate([*sizes.values()]), SHARES).tolist():
        yield dict.fromkeys(sizes, threshold)
    for thresholds in zip(*(np.quantile(each, SHARES).tolist() for each in sizes.values()), strict=True):
        yield dict(zip(sizes, thresholds, strict=True))


def _expected(surrogate: Surrogate, thresholds: Thresholds) -> Surrogate:
    """Each weight's mean over all pruned final copies, and how far it follows its pattern."""
    weights = surrogate.matrices()
    strengths = {name: torch.zeros_like(weights[name]) for name in surrogate.strengths}
    result = surrogate.copy(strengths)
    for name, mean in result.matrices().items():
        mean.zero_()
        for offset in OFFSETS:
            moved = weights[name] + offset * surrogate.strengths.get(name, 0)
            mean += (part := hardshrink(moved, thresholds[name]) / len(OFFSETS))
            if name in strengths:
                strengths[name] += offset * part
    return result
