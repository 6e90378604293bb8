"""Checks a model before training. Each check returns its problems, so that the user sees them all at once."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from math import sqrt

import numpy as np
import torch
from torch import nn

from fedcip.provisioning.data_sample import TRIAL_SAMPLES, DataSample
from fedcip_client.data.batches import Inputs, loader_of, logits, split
from fedcip_client.weights import fixed_of, load_into
from fedcip_common.model.layout import Layout, Weights
from fedcip_common.watermark.fingerprints import Fingerprints, Pattern, rms
from fedcip_common.watermark.marks import MarkPlan

LARGEST_PARAMETER = 2.0**16
FEWEST_STEPS = 2**6
"""A tensor's typical value must be this many steps, or its few large values have made its step too coarse."""
MOST_LOST = 0.05
"""Of the accuracy that the first model has. Training wins back part of what marks cost it."""
AFFORDABLE_LOSS = 0.01
"""Marks that cost more are left out, unless the settings need them."""
BATCH = 32
_COMPLEX = (
    "{} is complex, and only real numbers are averaged. Hold it as torch.view_as_real gives it, and call "
    "view_as_complex in forward."
)

Batch = tuple[Inputs, torch.Tensor]


def trial_batches(model: nn.Module, data: DataSample) -> list[Batch]:
    """None, unless the model is a classifier whose batches the built-in loop understands."""
    batches: list[Batch] = []
    with suppress(Exception):  # The short round reports what is wrong.
        for batch in loader_of(data.trial, BATCH, model):
            batches.append(split(batch, model))
            if sum(len(labels) for _, labels in batches) >= TRIAL_SAMPLES:
                break
        with torch.no_grad():
            shape, labels = logits(model.eval(), batches[0][0]).shape, batches[0][1]
        if len(shape) == 2 and shape[1] > 1 and labels.ndim == 1 and not labels.is_floating_point():
            return batches
    return []


def too_few_outputs(model: nn.Module, batches: list[Batch], classes: int) -> Iterator[str]:
    with torch.no_grad():
        if batches and (outputs := logits(model.eval(), batches[0][0]).shape[1]) < classes:
            yield f"task.model has {outputs} outputs, for {classes} classes."


def unsupported_state(model: nn.Module) -> Iterator[str]:
    for name, value in model.state_dict(keep_vars=True).items():
        if not isinstance(value, torch.Tensor):
            yield (
                f"{name} is a {type(value).__name__}, and only tensors can be averaged or kept. Hold it in a "
                "buffer, or outside the state dict."
            )
        elif nn.parameter.is_lazy(value):
            yield (
                f"{name} is lazy, and has no shape yet. Call the model on one batch before the factory "
                "returns it."
            )
        elif value.layout != torch.strided or value.is_quantized:
            yield (
                f"{name} is sparse or quantised, and cannot be stored. Make it dense, or a buffer with "
                "persistent=False."
            )
        elif value.is_complex() and value.requires_grad:
            yield _COMPLEX.format(name)


def unaveraged(first: nn.Module, trained: nn.Module, moved: Iterable[str]) -> Iterator[str]:
    """What training changes, and no average can follow."""
    before, after = first.state_dict(keep_vars=True), trained.state_dict()
    for name in moved:
        if before[name].is_complex():
            yield _COMPLEX.format(name)
        elif before[name].shape != after[name].shape or not (
            isinstance(before[name], nn.Parameter) or before[name].isfinite().all()
        ):
            yield (
                f"Training changes {name}, which starts out empty or infinite, as an observer does, and so "
                "cannot be averaged. Call the model on one batch before the factory returns it."
            )


def coarse_statistics(layout: Layout, trained: nn.Module) -> Iterator[str]:
    state = trained.state_dict()
    for tensor in (each for each in layout.packed if each.name.endswith("running_var")):
        if (
            variances := state[tensor.name]
        ).min() < FEWEST_STEPS * tensor.precision and variances.max() > LARGEST_PARAMETER:
            yield (
                f"{tensor.name} runs from {variances.min():.2g} to {variances.max():.2g}, too far apart to "
                "be encrypted together. Scale the model's inputs."
            )


def values_out_of_range(layout: Layout, weights: Weights) -> Iterator[str]:
    for tensor in layout.packed:
        sizes = np.abs(weights[tensor.name])
        if not np.isfinite(sizes).all():
            yield f"{tensor.name} holds NaN or infinity, which cannot be encrypted."
        elif tensor.role == "statistic" or sizes.max() <= 1:
            continue
        elif sizes.max() > LARGEST_PARAMETER or np.median(sizes[sizes > 0]) < FEWEST_STEPS * tensor.precision:
            yield (
                f"{tensor.name} has values up to {sizes.max():.3g}, out of the range in which it can be "
                "encrypted precisely. Rescale it or freeze it."
            )


@dataclass(frozen=True)
class Shift:
    """What marks and a final copy's fingerprint do to the first model, before any training."""

    changed: float
    """The share of its predictions."""
    accuracy: float
    lost: float
    has_learnt: bool
    """An untrained model's predictions are nearly ties, and any change shifts them."""

    @property
    def is_costly(self) -> bool:
        return self.has_learnt and self.lost > AFFORDABLE_LOSS

    def harm(self) -> str | None:
        if not self.has_learnt or self.lost <= MOST_LOST:
            return None
        return (
            f"The watermark would shift {self.changed:.0%} of the model's predictions, and take its accuracy "
            f"from {self.accuracy:.0%} to {self.accuracy - self.lost:.0%}. Use fewer watermark.bits, or let "
            "larger layers train."
        )


def measure_shift(
    model: nn.Module,
    layout: Layout,
    weights: Weights,
    batches: list[Batch],
    marks: MarkPlan,
    levels: tuple[int, ...],
) -> Shift:
    """With random positions and bits, as any federation's are."""
    rng, changed = np.random.default_rng(0), dict(weights)
    if levels:
        changed = Fingerprints(rng.bytes(32), layout).applied(weights, Pattern(""), levels)
    for tensor in layout.main_carriers:
        values, scale = changed[tensor.name].copy(), rms(weights[tensor.name])
        positions = rng.integers(values.size, size=round(marks.marked * values.size))
        values.flat[positions] = marks.strength * scale * rng.choice([-1, 1], positions.size)
        changed[tensor.name] = values

    fixed, predictions = fixed_of(model, layout), []
    for each in (changed, weights):
        load_into(model.eval(), layout, each, fixed)
        with torch.no_grad():
            predictions.append(torch.cat([logits(model, inputs).argmax(1) for inputs, _ in batches]).numpy())
    after, before = predictions
    labels = torch.cat([labels for _, labels in batches]).numpy()
    accuracy, guessing = (
        float((before == labels).mean()),
        np.unique(labels, return_counts=True)[1].max() / labels.size,
    )
    return Shift(
        changed=float((after != before).mean()),
        accuracy=accuracy,
        lost=accuracy - float((after == labels).mean()),
        has_learnt=bool(accuracy > max((1 + guessing) / 2, guessing + 3 / sqrt(labels.size))),
    )
