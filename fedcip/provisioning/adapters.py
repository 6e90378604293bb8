"""Finds low-rank adapters in a model, and what the tracer needs to take them out of a merged copy."""

import logging
from itertools import permutations

import torch
from torch import nn

from fedcip_common.kit.terms import Adapter
from fedcip_common.model.layout import Layout, Tensor

ANCHORS = 2


def find_adapters(model: nn.Module, layout: Layout) -> tuple[Adapter, ...]:
    """Pairs of carriers whose product has the shape of a frozen weight in the same module, as LoRA's do."""
    adapters = []
    for base in _frozen_matrices(layout):
        module = base.name.rpartition(".")[0].removesuffix(".base_layer").removesuffix(".base")
        inside = [
            each for each in layout.carriers if each.name.startswith(f"{module}.") and len(each.shape) == 2
        ]
        adapters += [
            _measured(model, module, Adapter(base=base.name, down=down.name, up=up.name))
            for down, up in permutations(inside, 2)
            if down.shape[0] == up.shape[1] < min(base.shape)
            and sorted((up.shape[0], down.shape[1])) == sorted(base.shape)
        ]
    return tuple(adapters)


def anchors(layout: Layout, adapters: tuple[Adapter, ...]) -> list[str]:
    """Frozen matrices that show the order of the adapters' inputs, when attention's own are rotated."""
    bases, downs = {each.base for each in adapters}, {each.down for each in adapters}
    widths = {tensor.shape[1] for tensor in layout.carriers if tensor.name in downs}
    oblong = [
        tensor
        for tensor in _frozen_matrices(layout)
        if tensor.name not in bases and max(tensor.shape) > min(tensor.shape) in widths
    ]
    return [tensor.name for tensor in sorted(oblong, key=lambda tensor: tensor.size)[:ANCHORS]]


def _frozen_matrices(layout: Layout) -> list[Tensor]:
    return [tensor for tensor in layout.tensors if tensor.role == "fixed" and len(tensor.shape) == 2]


@torch.no_grad()
def _measured(model: nn.Module, module: str, adapter: Adapter) -> Adapter:
    """The module's response to unit vectors is its merged weight."""
    state = model.state_dict()
    base, down, up = state[adapter.base], state[adapter.down], state[adapter.up]
    kept, layer = up.clone(), model.get_submodule(module).eval()
    units = torch.eye(down.shape[1], dtype=down.dtype)[: 8 * len(down)]
    try:
        up.zero_()
        plain = (layer(units) - layer(0 * units)).float()
        product = (units @ down.T @ up.normal_().T).float()
        change = (layer(units) - layer(0 * units)).float() - plain
        scale = float((change * product).sum() / product.square().sum())
        turned = (
            base[: len(units)].shape == plain.shape
            and torch.dist(base[: len(units)], plain) < 0.1 * plain.norm()
        )
        return Adapter.model_validate(dict(adapter) | {"scale": scale, "turned": bool(turned)})
    except Exception as error:  # The module is the user's code, and may raise anything.
        logging.getLogger(__name__).info("The scale of %s is unknown: %s", adapter.up, error)
        return adapter
    finally:
        up.copy_(kept)
