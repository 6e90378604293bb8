"""Tries a model before training. Each check returns its problems, so that the user sees them all at once."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from math import sqrt

import numpy as np
import torch
from torch import nn

from fedcip.provisioning.data_sample import TRIAL_SAMPLES, DataSample
from fedcip_client import training
from fedcip_client.data.batches import Inputs, Loaded, loader_of, logits, split
from fedcip_client.hooks import Hooks
from fedcip_client.sensitivity import Call, recorded_calls
from fedcip_client.weights import fixed_of, load_into
from fedcip_common.config.models import Config
from fedcip_common.errors import InputError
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

Batch = tuple[Inputs, torch.Tensor]


def trial_batches(model: nn.Module, data: DataSample, hooks: Hooks) -> list[Batch]:
    """None, if only the user's own functions understand the batches."""
    batches: list[Batch] = []
    try:
        for batch in loader_of(data.trial, BATCH, model):
            batches.append(split(batch, model))
            if sum(len(labels) for _, labels in batches) >= TRIAL_SAMPLES:
                break
        with torch.no_grad():
            shape = tuple(logits(model.eval(), batches[0][0]).shape)
    except Exception as error:  # The model and the loader are the user's code, and may raise anything.
        if hooks.train:
            return []
        raise InputError(f"task.model fails on a batch of the data: {error}") from error
    is_classifier = len(shape) == 2 and batches[0][1].ndim == 1 and not batches[0][1].is_floating_point()
    if not hooks.train and (len(shape) < 2 or shape[1] < len(data.labels)):
        raise InputError(f"task.model has outputs of shape {shape}, for {len(data.labels)} classes.")
    return batches if is_classifier else []


def constant_buffers(model: nn.Module, batches: list[Batch]) -> set[str]:
    """Those that a training pass leaves alone, such as masks and position tables. They need not travel."""
    buffers = {name: value for name, value in model.named_buffers() if "running_" not in name}
    if not batches or not any(value.is_floating_point() for value in buffers.values()):
        return set()
    used = copy.deepcopy(model).train()
    with torch.no_grad():
        logits(used, batches[0][0])
    return {name for name, value in used.named_buffers() if name in buffers and value.equal(buffers[name])}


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


def first_step(
    model: nn.Module, config: Config, data: DataSample, hooks: Hooks
) -> tuple[list[Call], list[str]]:
    """Train and evaluate a copy of the model on one batch. Returns how it was called, and the problems."""
    model, settings = copy.deepcopy(model), config.training.model_copy(update={"epochs": 1})
    problems = []
    with recorded_calls(model) as calls:
        for name, samples in (("Training", data.trial), ("Evaluation", data.test)):
            try:
                first = _FirstBatch(islice(loader_of(samples, BATCH, model), 1) if len(samples) else ())
                if name == "Training":
                    training.train(model, Loaded(first), settings, np.random.default_rng(0), hooks)
                elif first:
                    training.accuracy(model, Loaded(first), hooks)
            except Exception as error:  # The user's code may raise anything.
                cause = error if isinstance(error, InputError) else repr(error)
                problems.append(f"{name} fails on a first batch: {cause}")
    return calls[:1], problems


class _FirstBatch(list[object]):
    dataset = range(BATCH)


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
    for each in (changed, weights):  # The model is left as it was.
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
