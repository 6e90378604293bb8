"""What each of ONNX's operators does to a stored weight, undone."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from fedcip_tracer.suspect.stored import Array, dequantise, unpack_bits

# For each input that holds a weight, those that hold its scale and its zero point.
_QUANTISED: dict[str, dict[int, tuple[int | None, int]]] = {
    "QLinearConv": {3: (4, 5)},
    "QLinearMatMul": {3: (4, 5)},
    "QGemm": {3: (4, 5)},
    "DynamicQuantizeMatMul": {1: (2, 3)},
    "MatMulIntegerToFloat": {1: (3, 5)},
    "MatMulInteger": {1: (None, 3)},
    "ConvInteger": {1: (None, 3)},
    "QAttention": {1: (4, 7)},
    "DynamicQuantizeLSTM": {1: (8, 9), 2: (10, 11)},
}
# Which of ONNX's gates each of torch's is.
_GATES = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 2, 3, 1], "DynamicQuantizeLSTM": [0, 2, 3, 1]}


@dataclass(frozen=True)
class Operator:
    node: onnx.NodeProto
    inputs: list[Array | None]
    """Those that are constant."""

    @cached_property
    def _attributes(self) -> dict[str, Any]:
        return {each.name: onnx.helper.get_attribute_value(each) for each in self.node.attribute}

    def _input(self, position: int | None, default: Any = 0) -> Array:
        found = self.inputs[position] if position is not None and position < len(self.inputs) else None
        return np.asarray(default) if found is None else found

    def folded(self) -> Array | None:
        """The result of an operator that only prepares a weight, or None for any other."""
        if not self.inputs or (first := self.inputs[0]) is None:
            return None
        match self.node.op_type:
            # Skipping both halves of a fake quantisation leaves the weight as it was stored.
            case "Identity" | "Cast" | "CastLike" | "QuantizeLinear":
                return first
            case "DequantizeLinear" if first.dtype.kind in "iu" or not (first % 1).any():
                return dequantise(first, self._input(1, 1), self._input(2), self._attributes.get("axis", 1))
            case "DequantizeLinear":
                return first
            case "Transpose":
                return first.transpose(self._attributes.get("perm"))
            case "Mul" if (factor := self.inputs[1]) is not None and factor.shape in (first.shape, ()):
                return np.multiply(first, factor, dtype=np.float32)
        return None

    def weights(self, position: int, scale: Array | None) -> list[Array]:
        """The tensors of torch's that make up one constant input. `scale` is one that was found by name."""
        kind, values = self.node.op_type, self._input(position)
        if kind == "MatMulNBits" and position in (1, 2, 3):
            return [self._in_blocks()] if position == 1 else []
        if kind == "GatherBlockQuantized" and position in (0, 2, 3):
            return [] if position else [dequantise(values, self._input(2), self._input(3))]
        if kind in _GATES and position in (1, 2):
            return [self._recurrent(position, direction) for direction in range(len(values))]
        if values.ndim < 2 or position not in _QUANTISED.get(kind, (1,)):
            return [values]
        is_product = "MatMul" in kind or "Gemm" in kind or kind in ("Attention", "QAttention")
        is_turned = is_product and not self._attributes.get("transB")
        if kind in _QUANTISED:
            scale_at, zero_point_at = _QUANTISED[kind][position]
            scale = self._input(scale_at, 1 if scale is None else scale)
            values = dequantise(values, scale, self._input(zero_point_at), -1 if is_turned else 0)
        values = values.swapaxes(-1, -2) if is_turned else values
        if not kind.endswith("Attention") or not is_product:
            return [values]
        # The model may have had the query, the key and the value apart or in one.
        sizes = self._attributes.get("qkv_hidden_sizes")
        return [*np.split(values, np.cumsum(sizes[:2]) if sizes else 3), values]

    def _recurrent(self, position: int, direction: int) -> Array:
        kind, values = self.node.op_type, self._input(position)[direction]
        if kind in _QUANTISED:
            scale, zero_point = (self._input(each)[direction] for each in _QUANTISED[kind][position])
            values = dequantise(values, scale, zero_point, -1).T
        gates = np.split(values, len(_GATES[kind]))
        return np.concatenate([gates[gate] for gate in _GATES[kind]])

    def _in_blocks(self) -> Array:
        rows, columns, bits = self._attributes["N"], self._attributes["K"], self._attributes.get("bits", 4)
        values = unpack_bits(self._input(1).reshape(rows, -1), bits)
        scale, zero_point = self._input(2).reshape(rows, -1), self._input(3, 2 ** (bits - 1))
        if zero_point.ndim:
            zero_point = zero_point.reshape(rows, -1)
        if zero_point.dtype == np.uint8:
            zero_point = unpack_bits(zero_point, bits)[:, : scale.shape[1]]
        return dequantise(values, scale, zero_point)[:, :columns]
