"""Moves weights between a torch model, the layout's arrays and safetensors files."""

import json
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from fedcip_common.errors import InputError
from fedcip_common.files import write_durably
from fedcip_common.kit.terms import Terms
from fedcip_common.model.layout import Layout, Weights

Flat = dict[str, torch.Tensor]
"""The tensors that travel, as vectors of float32."""


def flat_of(model: nn.Module, layout: Layout) -> Flat:
    """On the model's device. They may be the model's own memory."""
    state = model.state_dict()
    return {tensor.name: state[tensor.name].reshape(-1).float() for tensor in layout.packed}


def matrices_of(model: nn.Module) -> dict[str, nn.Parameter]:
    """Those that train, with convolutions and embeddings."""
    return {name: each for name, each in model.named_parameters() if each.requires_grad and each.ndim > 1}


def as_held(model: nn.Module, weights: Weights) -> Flat:
    """On the model's device, and rounded as it would round them."""
    state = model.state_dict()
    return {name: torch.as_tensor(each).to(state[name]).reshape(-1).float() for name, each in weights.items()}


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
    try:
        model.load_state_dict(whole_state(layout, weights, fixed))
    except RuntimeError as error:
        raise InputError(f"The model built here is not the federation's: {error}") from error


def serialise(state: Mapping[str, torch.Tensor], metadata: dict[str, str] | None = None) -> bytes:
    # Safetensors refuses tied tensors unless each has memory of its own.
    return safetensors.torch.save(
        {name: _copied(value, value.dtype) for name, value in state.items()}, metadata
    )


def save_model(path: Path, state: Mapping[str, torch.Tensor], terms: Terms) -> None:
    """A plain state dict. Its metadata names the model and its outputs, and is the same for every member."""
    path.parent.mkdir(exist_ok=True)
    write_durably(
        path, serialise(state, {"format": "pt", "model": terms.model, "labels": json.dumps(terms.labels)})
    )
