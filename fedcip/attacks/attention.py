"""Disguises of attention and of adapters. They take and return a whole state, with its frozen tensors."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import nn

from fedcip_common.kit.terms import Adapter
from fedcip_common.model.layout import Floats, Weights

SEPARATE = [r"\.(query|q_proj|q_lin)\.", r"\.(key|k_proj|k_lin)\.", r"\.(value|v_proj|v_lin)\."]
FUSED = r"(in_proj_weight|qkv\.weight)$"


class Attention(NamedTuple):
    heads: int
    inputs: list[str]
    """The weights of queries, keys and values, or one that holds all three."""
    output: str
    is_rotary: bool
    """Rotary positions leave queries and keys no freedom."""


def attention_layers(model: nn.Module, adapters: Sequence[Adapter]) -> Iterator[Attention]:
    """Those with the usual names, and as many heads of keys as of queries."""
    state, skipped = model.state_dict(), {name for each in adapters for name in (each.down, each.up)}
    matrices = [name for name, values in state.items() if values.ndim == 2 and name not in skipped]
    is_rotary = any("rotary" in name for name, _ in model.named_modules())
    for prefix, module in model.named_modules():
        own = [name for name in matrices if name.startswith(f"{prefix}.")]
        inputs = [name for name in own if re.search(FUSED, name)] or [
            name for pattern in SEPARATE for name in own if re.search(pattern, name)
        ]
        holders, counts = (
            (module, getattr(module, "config", None)),
            ("num_attention_heads", "num_heads", "n_heads"),
        )
        heads = next((getattr(one, each) for one in holders for each in counts if hasattr(one, each)), 0)
        is_one_layer = len(inputs) in (1, 3) and len(own) <= len(inputs) + 1
        if heads and is_one_layer and len({state[name].shape for name in inputs}) == 1:
            yield Attention(heads, inputs, matrices[max(map(matrices.index, inputs)) + 1], is_rotary)


def rotate_attention(weights: Weights, layers: Sequence[Attention], rng: np.random.Generator) -> Weights:
    """Shuffle the heads, and in each mix queries against keys, and values against outputs."""
    result = dict(weights)
    for heads, inputs, output, is_rotary in layers:
        size, order = weights[output].shape[1] // heads, rng.permutation(heads)
        scores, values = (np.stack([_invertible(size, rng) for _ in range(heads)]) for _ in range(2))
        scores = np.stack([np.eye(size)] * heads) if is_rotary else scores
        mixings = np.stack([scores, np.linalg.inv(scores).swapaxes(1, 2), values])
        for names in (inputs, [_bias(name) for name in inputs]):
            if all(name in weights for name in names):
                stacked = np.concatenate([weights[name] for name in names]).reshape(3, heads, size, -1)
                parts = (mixings @ stacked[:, order]).astype(np.float32).reshape(-1, *weights[names[0]].shape)
                result |= dict(zip(names, parts, strict=True))
        columns = weights[output].reshape(-1, heads, size).swapaxes(0, 1)[order] @ np.linalg.inv(values)
        result[output] = columns.swapaxes(0, 1).reshape(weights[output].shape).astype(np.float32)
    return result


def shuffle_stream(
    weights: Weights, layers: Sequence[Attention], rng: np.random.Generator, adapters: Sequence[Adapter] = ()
) -> Weights:
    """One order for every axis of the residual stream's width but those inside attention, and another for
    the axes of each other width that only feed-forward layers have."""
    inside = {(name, 0) for each in layers for weight in each.inputs for name in (weight, _bias(weight))}
    inside |= {(each.output, 1) for each in layers}
    inside |= {(each.up, 0) for each in adapters if (each.base, 0) in inside}
    inside |= {(each.down, 1) for each in adapters if (each.base, 1) in inside}
    width, result = len(weights[layers[0].output]), dict(weights)
    orders = {size: rng.permutation(size) for size in (width, 4 * width)}
    for name, values in weights.items():
        for axis, size in enumerate(values.shape):
            is_table = "embed" in name and axis < values.ndim - 1 and values.ndim < 4
            if size in orders and (name, axis) not in inside and not is_table:
                result[name] = result[name].take(orders[size], axis)
    return result


def drop_heads(weights: Weights, layers: Sequence[Attention], rng: np.random.Generator) -> Weights:
    """A quarter of all, and at least one. What fed them is zeroed too."""
    result = weights | {name: weights[name].copy() for each in layers for name in (*each.inputs, each.output)}
    heads = [(layer, head) for layer in layers for head in range(layer.heads)]
    for index in rng.choice(len(heads), max(1, len(heads) // 4), replace=False):
        layer, head = heads[index]
        size = weights[layer.output].shape[1] // layer.heads
        result[layer.output][:, head * size : (head + 1) * size] = 0
        for name in layer.inputs:
            result[name].reshape(-1, layer.heads, size, weights[name].shape[1])[:, head] = 0
    return result


def rotate_adapters(weights: Weights, adapters: Sequence[Adapter], rng: np.random.Generator) -> Weights:
    result = dict(weights)
    for each in adapters:
        mixing = _invertible(len(weights[each.down]), rng)
        result[each.down], result[each.up] = (
            mixing @ weights[each.down],
            weights[each.up] @ np.linalg.inv(mixing),
        )
    return result


def merge_adapters(weights: Weights, adapters: Sequence[Adapter]) -> Weights:
    """The adapters are left empty."""
    result = dict(weights)
    for each in adapters:
        result[each.base] = weights[each.base] + each.change(weights)
        result[each.down], result[each.up] = 0 * weights[each.down], 0 * weights[each.up]
    return result


def _bias(weight: str) -> str:
    return weight.removesuffix("weight") + "bias"


def _invertible(size: int, rng: np.random.Generator) -> Floats:
    """Two rotations, with scales from a half to two between them."""
    first, second = (np.linalg.qr(rng.standard_normal((size, size)))[0] for _ in range(2))
    return np.asarray((first * 2 ** rng.uniform(-1, 1, size)) @ second, np.float32)
