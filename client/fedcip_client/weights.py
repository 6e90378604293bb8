"""Moves weights between a torch model, the layout's arrays and safetensors files."""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from fedcip_common.errors import InputError
from fedcip_common.files import write_durably
from fedcip_common.kit.kits import ClientKit, OwnerKit
from fedcip_common.kit.terms import Terms
from fedcip_common.model.layout import Layout, Weights
from fedcip_common.watermark.stamp import stamped

Flat = dict[str, torch.Tensor]
"""The tensors that travel, as vectors of float32."""


def flat_of(model: nn.Module, layout: Layout) -> Flat:
    """On the model's device. They may be the model's own memory."""
    state = model.state_dict()
    return {tensor.name: state[tensor.name].reshape(-1).float() for tensor in layout.packed}


def matrices_of(model: nn.Module) -> dict[str, nn.Parameter]:
    """Those that train, with convolutions and embeddings."""
    return {name: each for name, each in model.named_parameters() if each.requires_grad and each.ndim > 1}


def travelling(model: nn.Module, flat: Flat) -> dict[str, torch.Tensor]:
    """In their own shapes, on the same memory."""
    state = model.state_dict()
    return {name: values.view(state[name].shape) for name, values in flat.items()}


def with_server_rate[T: (Flat, Weights)](layout: Layout, received: T, trained: T, rate: float) -> T:
    """Parameters move `rate` times as far as they were trained. Statistics are estimates, and stay."""
    if rate == 1:
        return trained
    names = (tensor.name for tensor in layout.packed if tensor.role != "statistic")
    return trained | {name: received[name] + rate * (trained[name] - received[name]) for name in names}


def final_state(model: nn.Module, terms: Terms, weights: Weights) -> dict[str, torch.Tensor]:
    """A final copy as it is kept. `model` holds the weights, and gets the stamp."""
    state = model.state_dict()
    if terms.watermark.fingerprint:
        for name, values in stamped(terms.layout, weights).items():
            state[name].copy_(torch.as_tensor(values))
    return state


@contextmanager
def unfrozen(model: nn.Module, names: Collection[str]) -> Iterator[None]:
    """For parameters that training changes without a gradient, such as a moving average's."""
    frozen = [
        each
        for name, each in model.named_parameters()
        if name in names and each.is_floating_point() and not each.requires_grad
    ]
    try:
        for each in frozen:
            each.requires_grad_(True)
        yield
    finally:
        for each in frozen:
            each.requires_grad_(False)


def changed(model: nn.Module, before: Mapping[str, torch.Tensor]) -> list[str]:
    """BatchNorm's count of batches is no part of what a model has learnt."""
    state = model.state_dict()
    names = (name for name in before if name in state and not name.endswith("num_batches_tracked"))
    return [name for name in names if not _is_same(state[name], before[name].to(state[name].device))]


def _is_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and (
        one.equal(other) or bool(((one == other) | (one.isnan() & other.isnan())).all())
    )


def _like(values: torch.Tensor, held: torch.Tensor) -> torch.Tensor:
    """An average of counters or flags is rounded."""
    return values if held.is_floating_point() or not values.is_floating_point() else values.round()


def as_held(model: nn.Module, weights: Weights) -> Flat:
    """On the model's device, and rounded as it would round them."""
    state = model.state_dict()
    return {
        name: _like(torch.as_tensor(each), state[name]).to(state[name]).reshape(-1).float()
        for name, each in weights.items()
    }


def weights_of(model: nn.Module, layout: Layout) -> Weights:
    """A copy of the tensors that travel."""
    state = model.state_dict()
    return {tensor.name: _copied(state[tensor.name], torch.float32).numpy() for tensor in layout.packed}


def _copied(value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return value.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


def fixed_of(model: nn.Module, layout: Layout) -> dict[str, torch.Tensor]:
    state = model.state_dict()
    return {tensor.name: state[tensor.name] for tensor in layout.tensors if tensor.role == "fixed"}


def whole_state(
    layout: Layout, weights: Weights, fixed: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    state = {name: torch.as_tensor(values) for name, values in weights.items()} | dict(fixed)
    return {tensor.name: state[tensor.tied_to or tensor.name] for tensor in layout.tensors}


def load_into(model: nn.Module, layout: Layout, weights: Weights, fixed: Mapping[str, torch.Tensor]) -> None:
    held, state = model.state_dict(), whole_state(layout, weights, fixed)
    state |= {name: _like(state[name], held[name]) for name in weights if name in held}
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise InputError(f"The model built here is not the federation's: {error}") from error


def serialise(state: Mapping[str, torch.Tensor], metadata: dict[str, str] | None = None) -> bytes:
    # Safetensors refuses tied tensors unless each has memory of its own.
    return safetensors.torch.save(
        {name: _copied(value, value.dtype) for name, value in state.items()}, metadata
    )


def save_model(path: Path, state: Mapping[str, torch.Tensor], kit: ClientKit | OwnerKit) -> None:
    """A plain state dict. Its metadata names the model and its outputs, says how a table's columns are
    prepared, and is the same for every member."""
    metadata = {"format": "pt", "model": kit.terms.model, "labels": json.dumps(kit.terms.labels)}
    if kit.preparation:
        metadata["preparation"] = kit.preparation.model_dump_json()
    path.parent.mkdir(exist_ok=True)
    write_durably(path, serialise(state, metadata))
