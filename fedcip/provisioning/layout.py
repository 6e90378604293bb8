"""Reads the layout off a torch model, so that the server and the tracer need no model code."""

from collections.abc import Callable, Collection, Mapping
from math import ceil, log2
from typing import Literal

import torch
from torch import nn

from fedcip_client.weights import matrices_of
from fedcip_common.model.layout import VALUE_BITS, Layout, Tensor
from fedcip_common.watermark.fingerprints import rms

FEWEST_CARRIERS = 64
"""A fingerprint's score is at most the root of the weights that it covers, and must pass about 6."""
FEW_CARRIERS = 20_000
"""Below this, a fingerprint cannot be found without the owner's copy."""
ENOUGH_MAIN = 2**20
SMALL = 4096
"""A tensor of up to this size, or a vector, costs little to send wide."""
PARAMETER_HEADROOM = 4
STATISTIC_HEADROOM = 10
COUNTER_HEADROOM = 20
"""Extra bits of range for wide tensors. A running statistic's first values say little of its later ones."""
GROWTH, GROWTH_FROM_A_BASE, OUTLIER_GROWTH = 181, 23, 4
"""A narrow tensor's limit is at least so many times its first RMS, and its largest first value."""
LOWEST_LIMIT = 1
FEWEST_STEPS = 512
"""In a narrow tensor's RMS."""


def describe(
    model: nn.Module, moving: Mapping[str, torch.Tensor] | None = None, used: Collection[str] | None = None
) -> Layout:
    """`moving` has the buffers that training changed, as it left them. `used` names inference's matrices."""
    moving = moving or {}
    state, carriers = model.state_dict(keep_vars=True), matrices_of(model)
    if sum(each.numel() for each in carriers.values()) < FEWEST_CARRIERS:
        carriers = {}
    main = _choose_main(model, carriers if used is None else used) & carriers.keys()
    # A main carrier is in whole steps, by which a member's copy is told from a first model.
    main = main or set(sorted(carriers, key=lambda name: carriers[name].numel())[-1:])
    first_names: dict[int, str] = {}
    tensors = []
    for name, value in state.items():
        shape = tuple(value.shape)
        first = first_names.setdefault(id(value), name)
        is_parameter = isinstance(value, nn.Parameter) and value.requires_grad
        if first != name:
            tensor = Tensor(name=name, shape=shape, role="tied", tied_to=first)
        elif not _can_travel(value, name in moving or "running_" in name):
            tensor = Tensor(name=name, shape=shape, role="fixed")
        elif name in main:
            tensor = Tensor(name=name, shape=shape, role="carrier", exponent=_exponent(value))
        elif is_parameter:
            wide = value.ndim < 2 or value.numel() <= SMALL
            exponent = _exponent(value) + (PARAMETER_HEADROOM if wide else 0)
            role: Literal["carrier", "parameter"] = "carrier" if name in carriers else "parameter"
            tensor = Tensor(name=name, shape=shape, role=role, main=False, exponent=exponent, wide=wide)
        else:
            headroom = STATISTIC_HEADROOM if value.is_floating_point() else COUNTER_HEADROOM
            exponent = max(_exponent(value) + headroom, _exponent(moving.get(name, value)) - 2)
            tensor = Tensor(name=name, shape=shape, role="statistic", exponent=exponent, wide=True)
        tensors.append(tensor)
    return Layout(tensors=tuple(tensors), most_blocks=None)


def narrowed(layout: Layout, state: Mapping[str, torch.Tensor], has_base: Callable[[str], bool]) -> Layout:
    """Large matrices get a step that follows their own scale, if that saves a block.

    One that starts at zero, or has far outliers, keeps its fine step. Pretrained ones grow less than random
    ones and move in smaller steps, so they get less room and more precision.
    """

    def narrow(tensor: Tensor) -> Tensor:
        if tensor.role != "carrier" or tensor.size <= SMALL:
            return tensor
        values = state[tensor.name].detach().float().nan_to_num(0, 0, 0)
        size, growth = rms(values), GROWTH_FROM_A_BASE if has_base(tensor.name) else GROWTH
        limit = max(growth * size, OUTLIER_GROWTH * float(values.abs().max()), LOWEST_LIMIT)
        exponent = ceil(log2(min(limit, tensor.limit))) - VALUE_BITS
        fitted = tensor.model_copy(update={"narrow": True, "exponent": exponent})
        return fitted if FEWEST_STEPS * fitted.step <= size and limit <= tensor.limit else tensor

    result = Layout(tensors=tuple(map(narrow, layout.tensors)), most_blocks=None)
    return result if len(result.blocks) < len(layout.blocks) else layout


def _can_travel(value: torch.Tensor, is_moving: bool) -> bool:
    if value.is_complex() or not value.numel():
        return False
    return value.requires_grad or (is_moving and bool(value.isfinite().all()))


def _exponent(value: torch.Tensor) -> int:
    return ceil(log2(max(1.0, float(value.detach().float().abs().nan_to_num(0, 0).max()))))


def _choose_main(model: nn.Module, used: Collection[str]) -> set[str]:
    """The largest of these weight matrices, later ones first, without the stem and the head."""

    def owner(name: str) -> nn.Module:
        return model.get_submodule(name.rpartition(".")[0])

    matrices = {
        name: value
        for name, value in model.named_parameters()
        if value.ndim >= 2
        and not isinstance(owner(name), nn.LayerNorm)
        and (name in used or not value.requires_grad)
    }
    names = list(matrices)[:-1]
    if names and matrices[names[0]].ndim > 2:
        del names[0]
    sizes = {name: matrices[name].numel() for name in reversed(names) if matrices[name].requires_grad}
    # An embedding is a text model's stem, but in a shallow one it is all there is.
    deep = {n: size for n, size in sizes.items() if not isinstance(owner(n), nn.Embedding | nn.EmbeddingBag)}
    if sum(deep.values()) >= FEW_CARRIERS:
        sizes = deep

    chosen: dict[str, int] = {}
    largest = max(sizes.values(), default=0)
    for name, size in sorted(sizes.items(), key=lambda item: -item[1]):
        if size == largest or (sum(chosen.values()) < ENOUGH_MAIN and 16 * size >= largest):
            chosen[name] = size
    return set(chosen)
