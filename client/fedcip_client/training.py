"""Local training and evaluation: the built-in loops, or the user's own."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from fedcip_client.data.batches import Data, device_of, loader_of
from fedcip_client.hooks import Context, Hooks, Loader, call, takes
from fedcip_client.objectives import Objective, class_weights
from fedcip_common.config.steering import Training
from fedcip_common.errors import InputError
from fedcip_common.progress_bars import tracked
from fedcip_common.references import resolve

EVALUATION_BATCH = 256
BUILT_IN = Hooks()


def train(
    model: nn.Module, data: Data, context: Context, rng: np.random.Generator, hooks: Hooks = BUILT_IN
) -> object:
    """Train in place with a fresh optimiser, and return what the last epoch did.

    `rng` decides the order of the batches, and nothing else.
    """
    settings, device, result = context.settings, device_of(model), None
    optimizer, loader = make_optimizer(model, context), loader_of(data, settings.batch_size, model, rng)
    pull = _ProximalPull(model, optimizer, settings.proximal_mu) if settings.proximal_mu else None
    epoch = hooks.train or partial(_epoch, Objective(model, context, class_weights(model, data, context)))
    for number in range(1, settings.epochs + 1):
        result = call(epoch, replace(context, epoch=number), model.train(), loader, optimizer, device)
    if pull and not pull.steps:
        raise InputError(
            "training.proximal-mu acts through the optimiser given, which task.train never used."
        )
    model.zero_grad()
    return result


def evaluate(model: nn.Module, data: Data, context: Context, hooks: Hooks = BUILT_IN) -> object:
    """What the evaluation function returns."""
    if not len(data):
        return {}
    loader = loader_of(data, EVALUATION_BATCH, model)
    try:
        with torch.no_grad():
            if hooks.evaluate:
                return call(hooks.evaluate, context, model.eval(), loader, device_of(model))
            return Objective(model.eval(), context).metrics(loader)
    finally:
        for module in model.modules():  # A buffer that was made in inference mode could not be written again.
            for name, buffer in list(module.named_buffers(recurse=False)):
                if buffer.is_inference():
                    setattr(module, name, buffer.clone())


def _is_mixed(model: nn.Module, settings: Training, device: torch.device) -> bool:
    if settings.precision != "auto":
        return settings.precision == "mixed"
    # Under autocast, cuDNN runs recurrent layers in float16, which would need loss scaling.
    is_recurrent = any(isinstance(each, nn.RNNBase) for each in model.modules())
    return (
        device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False) and not is_recurrent
    )


def _epoch(
    objective: Objective,
    model: nn.Module,
    loader: Loader,
    optimizer: torch.optim.Optimizer,
    device: torch.device,
    context: Context,
) -> dict[str, torch.Tensor]:
    # bfloat16 has the range of float32, so it needs no loss scaling.
    precision = torch.autocast(
        device.type, torch.bfloat16, enabled=_is_mixed(model, context.settings, device)
    )
    total, samples = torch.zeros((), device=device), 0
    for batch in tracked(loader, f"{context.client}, epoch {context.epoch}"):
        with precision:
            _, labels, loss = objective.forward(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total.add_(loss.detach(), alpha=len(labels))
        samples += len(labels)
    return {"loss": objective.unit * total / samples}


def make_optimizer(model: nn.Module, context: Context) -> torch.optim.Optimizer:
    settings, parameters = context.settings, [each for each in model.parameters() if each.requires_grad]
    rate, decay = settings.learning_rate, settings.weight_decay
    # In torch 2.11 the CPU's fused SGD leaves most of a bfloat16 tensor as it was.
    fused = all(each.dtype == torch.float32 for each in parameters)
    fused &= not any(getattr(each, "sparse", False) is True for each in model.modules())
    if settings.optimizer == "adam":
        return torch.optim.Adam(parameters, rate, weight_decay=decay, fused=fused)
    if settings.optimizer == "sgd":
        return torch.optim.SGD(parameters, rate, settings.momentum, weight_decay=decay, fused=fused)
    factory = resolve("training.optimizer", settings.optimizer)
    optimizer = call(factory, context, parameters)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"training.optimizer: {settings.optimizer} returned no torch optimiser.")
    if context.lr_factor != 1 and not takes(factory, "context"):
        for group in optimizer.param_groups:
            group["lr"] *= context.lr_factor
    return optimizer


class _ProximalPull:
    """FedProx: adds the gradient of mu / 2 * |w - received|**2 before each step, so any loop gets it."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, mu: float) -> None:
        self._received = {each: each.detach().clone() for each in model.parameters() if each.requires_grad}
        self._mu, self.steps = mu, 0
        optimizer.register_step_pre_hook(self._before_step)

    def _before_step(
        self, optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if any(map(callable, (*args, *kwargs.values()))):
            raise InputError(
                "training.proximal-mu cannot reach a closure's loss. Add the term there, from "
                "context.received."
            )
        self.steps += 1
        scale = getattr(optimizer, "grad_scale", None)  # A GradScaler leaves a fused optimiser to unscale.
        for parameter, received in self._received.items():
            if parameter.grad is not None:
                pull = (parameter.detach() - received).mul_(self._mu)
                parameter.grad.add_(pull if scale is None else pull.mul_(scale))
