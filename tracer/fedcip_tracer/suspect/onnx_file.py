"""Reads the weights of an ONNX graph, in the order of their use and laid out as torch has them."""

from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from fedcip_common.errors import InputError
from fedcip_tracer.suspect import limits
from fedcip_tracer.suspect.files import beside
from fedcip_tracer.suspect.stored import Array, dequantise

# The inputs that hold an operator's weight, its scale and its zero point.
_QUANTISED = {
    "QLinearConv": (3, 4, 5),
    "QLinearMatMul": (3, 4, 5),
    "QGemm": (3, 4, 5),
    "DynamicQuantizeMatMul": (1, 2, 3),
    "MatMulInteger": (1, None, 3),
    "ConvInteger": (1, None, 3),
}


class Model:
    def __init__(self, path: Path) -> None:
        self.path = path
        limits.require("as an ONNX file, its size in bytes", path.stat().st_size, limits.MAX_ONNX_BYTES)
        self.graph = onnx.load_model(path, format="protobuf", load_external_data=False).graph
        if not self.graph.node and not self.graph.initializer:
            raise ValueError("it has no graph")
        self.stored = {tensor.name: tensor for tensor in self.graph.initializer}
        for node in self.graph.node:
            if node.op_type == "Constant" and "value" in _attributes(node):
                self.stored[node.output[0]] = _attributes(node)["value"]
        limits.require("the number of its tensors", len(self.stored), limits.MAX_TENSORS)
        locations = {
            _external(t).get("location") for t in self.stored.values() if t.data_location == t.EXTERNAL
        }
        self.external = sorted(beside(path, location) for location in locations)

    def read(self) -> Iterator[tuple[str, Array]]:
        # Each constant value of the graph, with the name of the stored tensor that it comes from.
        constants = {
            name: (name, self._values(tensor))
            for name, tensor in self.stored.items()
            if tensor.data_type not in (tensor.STRING, tensor.COMPLEX64, tensor.COMPLEX128)
        }
        unused = dict(constants.values())
        for node in self.graph.node:
            inputs = [constants[name][1] if name in constants else None for name in node.input]
            if inputs and inputs[0] is not None and (folded := _fold(node, inputs[0], inputs)) is not None:
                constants[node.output[0]] = (constants[node.input[0]][0], folded)
                continue
            for position, name in enumerate(node.input):
                if name in constants and unused.pop(constants[name][0], None) is not None:
                    source, values = constants[name]
                    if values.ndim > 1:
                        values = _as_in_torch(node, position, values, inputs, constants.get(_scale_of(name)))
                    yield source.removesuffix("_quantized"), values
        yield from unused.items()

    def _values(self, tensor: onnx.TensorProto) -> Array:
        allowed = limits.unpacked_bytes(sum(file.stat().st_size for file in (self.path, *self.external)))
        limits.require("the size of a tensor in bytes", 4 * prod(tensor.dims), allowed)
        if tensor.data_location == tensor.EXTERNAL:
            entries = _external(tensor)
            file = beside(self.path, entries["location"])
            offset = int(entries.get("offset", 0))
            length = int(entries.get("length", file.stat().st_size - offset))
            if not 0 <= offset <= offset + length <= file.stat().st_size:
                raise InputError(f"its external data {file.name} is cut short")
            raw = np.fromfile(file, np.uint8, length, offset=offset).tobytes()
            tensor = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=raw)
        values = numpy_helper.to_array(tensor)
        return values if values.dtype.isbuiltin == 1 else values.astype(np.float32)


def _external(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def _scale_of(name: str) -> str:
    """ONNX Runtime's name for the scale of a weight whose operator does not take one."""
    return name.removesuffix("_quantized") + "_scale"


def _input(inputs: list[Array | None], position: int | None, default: Any) -> Array:
    found = inputs[position] if position is not None and position < len(inputs) else None
    return np.asarray(default) if found is None else found


def _fold(node: onnx.NodeProto, first: Array, inputs: list[Array | None]) -> Array | None:
    """The result of an operator that only prepares a weight, or None for any other."""
    match node.op_type:
        # Skipping both halves of a fake quantisation leaves the weight as it was stored.
        case "Identity" | "Cast" | "CastLike" | "QuantizeLinear":
            return first
        case "DequantizeLinear" if first.dtype.kind in "iu" or not (first % 1).any():
            return dequantise(
                first, _input(inputs, 1, 1), _input(inputs, 2, 0), _attributes(node).get("axis", 1)
            )
        case "DequantizeLinear":
            return first
        case "Transpose":
            return first.transpose(_attributes(node).get("perm"))
        case "Mul" if (factor := inputs[1]) is not None and factor.shape in (first.shape, ()):
            return np.multiply(first, factor, dtype=np.float32)
    return None


def _as_in_torch(
    node: onnx.NodeProto,
    position: int,
    values: Array,
    inputs: list[Array | None],
    scale: tuple[str, Array] | None,
) -> Array:
    weight, scale_at, zero_point_at = _QUANTISED.get(node.op_type, (1, None, None))
    if position != weight:
        return values
    is_gemm = node.op_type.endswith("Gemm")
    transposed = not _attributes(node).get("transB") if is_gemm else "MatMul" in node.op_type
    if node.op_type in _QUANTISED:
        factors = _input(inputs, scale_at, scale[1] if scale else 1)
        values = dequantise(values, factors, _input(inputs, zero_point_at, 0), -1 if transposed else 0)
    return values.swapaxes(-1, -2) if transposed else values
