"""Unpacks the weights that bitsandbytes, GPTQ, AWQ and compressed-tensors store in a few bits each.

Their own libraries need torch or a GPU, and would be given a stranger's tensors outside the confined reader.
"""

import json
from collections.abc import Callable, Mapping
from functools import partial
from math import prod

import numpy as np

from fedcip_tracer.suspect.stored import Array, Stored, dequantise, unpack_bits

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]

Layer = Mapping[str, Stored]
"""One layer's tensors, by what follows its name."""


def unpacked(tensors: dict[str, Stored]) -> dict[str, Stored]:
    """A layer that does not fit its convention stays as it is."""
    replacements: dict[str, tuple[str, Stored] | None] = {}
    for name in tensors:
        for marker, (unpack, suffixes) in _CONVENTIONS.items():
            if not name.endswith(marker):
                continue
            stem = name.removesuffix(marker)
            layer = {each: tensors[stem + each] for each in (*suffixes, marker) if stem + each in tensors}
            try:
                with np.errstate(all="ignore"):
                    shape = unpack(layer).shape
            except ValueError, LookupError, TypeError, ArithmeticError, RecursionError:
                continue
            replacements |= dict.fromkeys(stem + each for each in layer)
            weight = (
                f"{stem}weight" if f"{stem}weight" in replacements or f"{stem}weight" not in tensors else name
            )
            replacements[name] = weight, Stored(shape, partial(unpack, layer))
    return dict(filter(None, (replacements.get(name, (name, each)) for name, each in tensors.items())))


def _bitsandbytes(layer: Layer) -> Array:
    """Each half of a byte is an index into a table, and each block has a scale, perhaps quantised in turn."""
    state = json.loads(next(each for name, each in layer.items() if "quant_state" in name).raw().tobytes())
    scales = layer["weight.absmax"].read()
    if "nested_offset" in state:
        scales = layer["weight.nested_quant_map"].read()[layer["weight.absmax"].raw()]
        scales = _by_block(scales, layer["weight.nested_absmax"].read(), state["nested_blocksize"])
        scales += float(state["nested_offset"])
    codes = unpack_bits(layer["weight"].raw().reshape(-1), 4).reshape(-1, 2)[:, ::-1].reshape(-1)
    rows, columns = map(int, state["shape"])
    values = layer["weight.quant_map"].read().reshape(16)[codes[: rows * columns]]
    return _by_block(values, scales, state["blocksize"]).reshape(rows, columns)


def _by_block(values: Array, scales: Array, size: int) -> Array:
    return np.asarray(values.reshape(-1) * scales.reshape(-1)[np.arange(values.size) // size])


def _bitsandbytes_int8(layer: Layer) -> Array:
    return dequantise(layer["weight"].raw(), layer["SCB"].read() / 127, np.zeros(()))


def _gptq_or_awq(layer: Layer) -> Array:
    """GPTQ packs along the inputs, and AWQ along the outputs."""
    packed, scales = layer["qweight"].raw(), layer["scales"].read()
    (groups, outputs), bits = scales.shape, 32 * layer["qzeros"].shape[1] // scales.shape[1]
    zeros = unpack_bits(layer["qzeros"].raw(), bits)
    if is_gptq := packed.shape[1] == outputs:
        values = unpack_bits(packed.T, bits).T
    else:
        values, zeros = (
            each.reshape(len(each), -1, 8)[..., _AWQ_ORDER].reshape(-1, outputs)
            for each in (unpack_bits(packed, bits), zeros)
        )
    group = layer["g_idx"].raw() if "g_idx" in layer else np.arange(len(values)) * groups // len(values)
    group = group.reshape(len(values))
    steps = values.astype(np.float32)
    steps -= zeros.reshape(groups, outputs)[group]
    # GPTQ's first format stores each zero point less one, and only a setting says which this is.
    steps -= is_gptq and steps.mean() > 0.5
    return np.asarray(steps * scales[group]).T


def _compressed_tensors(layer: Layer) -> Array:
    packed, scales = layer["weight_packed"].raw(), layer["weight_scale"].read()
    rows, columns = map(int, layer["weight_shape"].raw())
    bits = 4 if prod(packed.shape) * packed.itemsize < rows * columns else 8
    values, zeros = unpack_bits(packed, bits)[:, :columns].reshape(rows, columns), np.array(2 ** (bits - 1))
    if "weight_zero_point" in layer and layer["weight_zero_point"].raw().dtype == np.int32:
        zeros = unpack_bits(layer["weight_zero_point"].raw().T, bits).T[:rows]
    if "weight_g_idx" in layer:
        group = layer["weight_g_idx"].raw().reshape(columns)
        scales, zeros = scales.reshape(rows, -1)[:, group], zeros[:, group] if zeros.ndim else zeros
    return dequantise(values, scales, zeros)


_FOUR_BITS = (
    "weight",
    "weight.absmax",
    "weight.quant_map",
    "weight.nested_absmax",
    "weight.nested_quant_map",
)
_CONVENTIONS: dict[str, tuple[Callable[[Layer], Array], tuple[str, ...]]] = {
    "weight.quant_state.bitsandbytes__nf4": (_bitsandbytes, _FOUR_BITS),
    "weight.quant_state.bitsandbytes__fp4": (_bitsandbytes, _FOUR_BITS),
    "SCB": (_bitsandbytes_int8, ("weight", "weight_format")),
    "qweight": (_gptq_or_awq, ("qzeros", "scales", "g_idx")),
    "weight_packed": (
        _compressed_tensors,
        ("weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx"),
    ),
}
"""By the tensor that gives each away, with the others that it uses."""
