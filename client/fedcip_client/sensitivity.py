"""How much noise in each of a model's weight matrices disturbs its outputs. It needs no label and no loss."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from fedcip_client.data.batches import tensors_in
from fedcip_client.weights import matrices_of

MOST_CALLS = 8
ENOUGH_ROWS = 48


class Call(NamedTuple):
    """The arguments of one forward pass."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def on(self, model: nn.Module) -> Any:
        return model(*self.args, **self.kwargs)

    def of_first_sample(self) -> Call:
        def cut(value: Any) -> Any:
            return value[:1] if isinstance(value, torch.Tensor) and value.ndim else value

        return Call(tuple(map(cut, self.args)), {name: cut(value) for name, value in self.kwargs.items()})


@contextmanager
def recorded_calls(model: nn.Module) -> Iterator[list[Call]]:
    """The first ones. So a model can be run on its own data, whatever a user's loop makes of a batch."""
    calls: list[Call] = []
    if isinstance(model, torch.jit.ScriptModule):  # It takes no hooks.
        yield calls
        return
    with model.register_forward_pre_hook(partial(_record, calls), with_kwargs=True):
        yield calls


def _record(calls: list[Call], _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if len(calls) < MOST_CALLS:
        calls.append(Call(args, dict(kwargs)))


def sensitivities(model: nn.Module, calls: Sequence[Call]) -> dict[str, float] | None:
    """For each matrix that inference uses: the variance that noise of RMS 1 in it would add to the outputs,
    as a share of the variance that the samples give them. None if that cannot be measured."""
    try:
        # cuDNN gives no gradient of a recurrent layer in evaluation mode.
        with torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):
            return _measure(model.eval(), matrices_of(model), list(calls))
    except Exception as error:  # The model is the user's code, and may raise anything.
        logging.getLogger(__name__).info("The model's sensitivity to noise is unknown: %s", error)
        return None


def _measure(model: nn.Module, matrices: Mapping[str, nn.Parameter], calls: list[Call]) -> dict[str, float]:
    """The gradient along a random direction has, on average, the squared length of the whole Jacobian."""
    energies: dict[str, float] = {}
    seen: list[torch.Tensor] = []
    while calls and sum(map(len, seen)) < ENOUGH_ROWS:
        output = next(each for each in tensors_in(calls.pop(0).on(model)) if each.requires_grad and each.ndim)
        rows = output.float().reshape(-1, output.shape[-1] if output.ndim > 1 else 1)
        gradients = torch.autograd.grad(rows, [*matrices.values()], torch.randn_like(rows), allow_unused=True)
        for name, gradient in zip(matrices, gradients, strict=True):
            if gradient is not None:
                values = gradient.coalesce().values() if gradient.is_sparse else gradient
                energies[name] = energies.get(name, 0) + float(values.float().norm()) ** 2
        seen.append(rows.detach())
    outputs = torch.cat(seen)
    spread = len(outputs) * float(outputs.var(0).sum())
    if not (spread > 0 and all(0 <= each < torch.inf for each in energies.values())):
        raise ValueError("its outputs do not vary, or its gradients are not finite")
    return {name: energy / spread for name, energy in energies.items()}
