"""Reads the layout off a torch model, so that the server and the tracer need no model code."""

from collections.abc import Collection
from itertools import permutations
from math import ceil, log2

import torch
from torch import nn

from fedcip_common.kit.terms import Adapter
from fedcip_common.model.layout import Layout, Tensor

ENOUGH_CARRIERS = 2**20
FEW_CARRIERS = 20_000
"""Below this, a fingerprint cannot be found without the owner's copy."""
SMALL = 4096
"""A tensor of up to this size, or a vector, costs little to send wide."""
PARAMETER_HEADROOM = 4
STATISTIC_HEADROOM = 10
"""Extra bits of range for wide tensors. A running statistic's first values say little of its later ones."""


def describe(model: nn.Module, constant: Collection[str] = ()) -> Layout:
    """`constant` names the buffers that training leaves alone."""
    state = model.state_dict(keep_vars=True)
    carriers = _choose_carriers(model)
    first_names: dict[int, str] = {}
    tensors = []
    for name, value in state.items():
        shape = tuple(value.shape)
        first = first_names.setdefault(id(value), name)
        is_parameter = isinstance(value, nn.Parameter)
        if first != name:
            tensor = Tensor(name=name, shape=shape, role="tied", tied_to=first)
        elif name in constant or not _can_travel(value):
            tensor = Tensor(name=name, shape=shape, role="fixed")
        elif name in carriers:
            tensor = Tensor(name=name, shape=shape, role="carrier", exponent=_exponent(value))
        elif is_parameter:
            wide = value.ndim < 2 or value.numel() <= SMALL
            exponent = _exponent(value) + (PARAMETER_HEADROOM if wide else 0)
            tensor = Tensor(name=name, shape=shape, role="parameter", exponent=exponent, wide=wide)
        else:
            exponent = _exponent(value) + STATISTIC_HEADROOM
            tensor = Tensor(name=name, shape=shape, role="statistic", exponent=exponent, wide=True)
        tensors.append(tensor)
    return Layout(tensors=tuple(tensors))


def find_adapters(layout: Layout) -> tuple[Adapter, ...]:
    """Pairs of carriers whose product has the shape of a frozen weight in the same module, as LoRA's do."""
    adapters = []
    for base in layout.tensors:
        if base.role == "fixed" and len(base.shape) == 2:
            module = base.name.rpartition(".")[0].removesuffix(".base_layer").removesuffix(".base")
            inside = [
                each
                for each in layout.carriers
                if each.name.startswith(f"{module}.") and len(each.shape) == 2
            ]
            adapters += [
                Adapter(base=base.name, down=down.name, up=up.name)
                for down, up in permutations(inside, 2)
                if down.shape[0] == up.shape[1] < min(base.shape)
                and sorted((up.shape[0], down.shape[1])) == sorted(base.shape)
            ]
    return tuple(adapters)


def _can_travel(value: torch.Tensor) -> bool:
    if not value.is_floating_point() or not value.numel():
        return False
    return value.requires_grad if isinstance(value, nn.Parameter) else bool(value.isfinite().all())


def _exponent(value: torch.Tensor) -> int:
    return ceil(log2(max(1.0, float(value.detach().abs().nan_to_num().max()))))


def _choose_carriers(model: nn.Module) -> set[str]:
    """The largest trainable weight matrices, later ones first, without the stem and the head."""

    def owner(name: str) -> nn.Module:
        return model.get_submodule(name.rpartition(".")[0])

    matrices = {
        name: value
        for name, value in model.named_parameters()
        if value.ndim >= 2 and not isinstance(owner(name), nn.LayerNorm)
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
        if size == largest or (sum(chosen.values()) < ENOUGH_CARRIERS and 16 * size >= largest):
            chosen[name] = size
    return set(chosen)
