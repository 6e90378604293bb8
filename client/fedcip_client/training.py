"""Local training and evaluation: a classifier's by default, or the user's own."""

from functools import partial
from numbers import Real

import numpy as np
import torch
from torch import nn

from fedcip_client.data.batches import Data, device_of, loader_of, logits, split
from fedcip_client.hooks import Hooks, Loader, resolve
from fedcip_common.config.models import Training
from fedcip_common.errors import InputError

EVALUATION_BATCH = 256
BUILT_IN = Hooks()


def train(
    model: nn.Module, data: Data, settings: Training, rng: np.random.Generator, hooks: Hooks = BUILT_IN
) -> None:
    """Train in place, with a fresh optimiser. `rng` decides the order of the batches, and nothing else."""
    optimizer, loader = make_optimizer(model, settings), loader_of(data, settings.batch_size, model, rng)
    device = device_of(model)
    epoch = hooks.train or partial(_epoch, mixed=_is_mixed(settings, device))
    for _ in range(settings.epochs):
        epoch(model.train(), loader, optimizer, device)
    model.zero_grad()


def _is_mixed(settings: Training, device: torch.device) -> bool:
    if settings.precision == "auto":
        return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return settings.precision == "mixed"


def _epoch(
    model: nn.Module, loader: Loader, optimizer: torch.optim.Optimizer, device: torch.device, mixed: bool
) -> None:
    # bfloat16 has the range of float32, so it needs no loss scaling.
    precision = torch.autocast(device.type, torch.bfloat16, enabled=mixed)
    for batch in loader:
        inputs, labels = split(batch, model)
        with precision:
            loss = nn.functional.cross_entropy(logits(model, inputs), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def make_optimizer(model: nn.Module, settings: Training) -> torch.optim.Optimizer:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    rate, decay = settings.learning_rate, settings.weight_decay
    # In torch 2.11 the CPU's fused SGD leaves most of a bfloat16 tensor as it was.
    fused = all(each.dtype == torch.float32 for each in parameters)
    if settings.optimizer == "adam":
        return torch.optim.Adam(parameters, rate, weight_decay=decay, fused=fused)
    if settings.optimizer == "sgd":
        return torch.optim.SGD(parameters, rate, settings.momentum, weight_decay=decay, fused=fused)
    optimizer = resolve("training.optimizer", settings.optimizer)(parameters)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"training.optimizer: {settings.optimizer} returned no torch optimiser.")
    return optimizer


def accuracy(model: nn.Module, data: Data, hooks: Hooks = BUILT_IN) -> float | None:
    """None if there are no samples."""
    if not len(data):
        return None
    with torch.no_grad():
        score: object = (hooks.evaluate or _accuracy)(
            model.eval(), loader_of(data, EVALUATION_BATCH, model), device_of(model)
        )
    if isinstance(score, torch.Tensor) and score.numel() == 1:
        score = score.item()
    if not isinstance(score, Real) or not 0 <= float(score) <= 1:
        raise InputError(f"task.evaluate must return one number from 0 to 1, not {score!r}.")
    return float(score)


def _accuracy(model: nn.Module, loader: Loader, device: torch.device) -> float:
    batches = (split(batch, model) for batch in loader)
    right = torch.cat([logits(model, inputs).argmax(1) == labels for inputs, labels in batches])
    return float(right.double().mean())
