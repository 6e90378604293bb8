"""How strong a fingerprint each carrier should get. No I/O.

The rules:

1. It follows what training has changed there, so that a leaker cannot put a carrier back and keep its worth.
2. The change is from the carrier's *base*: the weights that the model's factory gives every time, such as
   pretrained ones. A carrier that starts at random has no base, and all of it counts as learnt.
3. All carriers together may disturb the outputs by no more than a budget. The costliest give way first.
"""

from collections.abc import Mapping
from math import pi, sqrt

import torch
from torch import nn

from fedcip_common.model.layout import Layout
from fedcip_common.watermark.fingerprints import level_of

SHARE_OF_CHANGE = 0.3
BUDGET = 0.0025
"""A share of the variance of the outputs."""
USUAL_SENSITIVITY = 0.05
"""To noise as large as a carrier's own weights. It stands in where the model's own cannot be measured."""
BASE = "base/"
SAMPLE = 8192
"""So many of a base's values are in the kits."""


def base_samples(model: nn.Module) -> dict[str, torch.Tensor]:
    """Those on which two models from one factory agree are of bases."""
    return {
        BASE + name: _sample(values)
        for name, values in model.named_parameters()
        if values.ndim > 1 and values.is_floating_point()
    }


def choose_levels(
    layout: Layout,
    weights: Mapping[str, torch.Tensor],
    bases: Mapping[str, torch.Tensor],
    sensitivities: Mapping[str, float] | None,
) -> tuple[int, ...]:
    wanted, costs = [], []
    for tensor in layout.carriers:
        values = _sample(weights[tensor.name])
        wanted.append(strength := SHARE_OF_CHANGE * _deviation(values - bases.get(BASE + tensor.name, 0)))
        if sensitivities is None:
            costs.append(USUAL_SENSITIVITY * (strength / (_deviation(values) or 1)) ** 2)
        else:
            costs.append(sensitivities.get(tensor.name, 0) * strength**2)
    most = _largest_cost(costs)
    return tuple(
        level_of(tensor, strength * sqrt(most / cost) if cost > most else strength)
        for tensor, strength, cost in zip(layout.carriers, wanted, costs, strict=True)
    )


def _largest_cost(costs: list[float]) -> float:
    """What any one carrier may cost, for all to stay within the budget."""
    left = BUDGET
    for count, cost in zip(range(len(costs), 0, -1), sorted(costs), strict=True):
        if cost * count > left:
            return left / count
        left -= cost
    return BUDGET


def _sample(values: torch.Tensor) -> torch.Tensor:
    """Scattered by a large prime, so that it keeps to no row or column."""
    flat = values.detach().reshape(-1)
    return flat[torch.arange(min(len(flat), SAMPLE)) * 2_654_435_761 % len(flat)].float().cpu()


def _deviation(values: torch.Tensor) -> float:
    """The RMS, if the values are normal. A few large ones, such as marks, count for less."""
    return sqrt(pi / 2) * float(values.abs().mean())
