"""Reads the weights of an ONNX graph, in the order of their use and laid out as torch has them."""

from collections.abc import Callable, Iterator, Mapping
from operator import itemgetter
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from fedcip_common.errors import InputError
from fedcip_tracer.suspect import limits
from fedcip_tracer.suspect.onnx_operators import Operator
from fedcip_tracer.suspect.stored import Array, mapped


class Model:
    def __init__(self, path: Path) -> None:
        limits.require("as an ONNX file, its size in bytes", path.stat().st_size, limits.MAX_ONNX_BYTES)
        self.graph = onnx.load_model(path, format="protobuf", load_external_data=False).graph
        if not self.graph.node and not self.graph.initializer:
            raise ValueError("it has no graph")
        self._nodes, self._stored = list[onnx.NodeProto](), dict[str, onnx.TensorProto]()
        self._gather(self.graph)
        limits.require("the number of its tensors", len(self._stored), limits.MAX_TENSORS)
        outside = (each for each in self._stored.values() if each.data_location == each.EXTERNAL)
        self.external = sorted({_external(tensor)["location"] for tensor in outside})

    def _gather(self, graph: onnx.GraphProto) -> None:
        """With the graphs within its branches and loops."""
        self._stored |= {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:
            self._nodes.append(node)
            for attribute in node.attribute:
                if attribute.type == attribute.GRAPH:
                    self._gather(attribute.g)
                elif node.op_type == "Constant" and attribute.name == "value":
                    self._stored[node.output[0]] = attribute.t

    def read(self, locate: Callable[[str], Path]) -> Iterator[tuple[str, Array]]:
        files = {name: locate(name) for name in self.external}
        # Each constant value of the graph, with the name of the stored tensor that it comes from.
        constants = {
            name: (name, _values(tensor, files))
            for name, tensor in self._stored.items()
            if tensor.data_type not in (tensor.STRING, tensor.COMPLEX64, tensor.COMPLEX128)
        }
        unused = dict(constants.values())
        for node in self._nodes:
            inputs = [constants[name][1] if name in constants else None for name in node.input]
            operator = Operator(node, inputs)
            if (folded := operator.folded()) is not None:
                constants[node.output[0]] = (constants[node.input[0]][0], folded)
                continue
            found = []
            for position, name in enumerate(node.input):
                if name in constants and unused.pop(constants[name][0], None) is not None:
                    source, scale = constants[name][0], constants.get(_scale_of(name), ("", None))[1]
                    weights = enumerate(operator.weights(position, scale))
                    found += [(part, source.removesuffix("_quantized"), values) for part, values in weights]
            # Torch has all the weights of one direction before those of the other.
            for part, source, values in sorted(found, key=itemgetter(0)):
                yield f"{source}.{part}" if part else source, values
        yield from unused.items()


def _values(tensor: onnx.TensorProto, files: Mapping[str, Path]) -> Array:
    if tensor.data_location == tensor.EXTERNAL:
        entries = _external(tensor)
        data, offset = mapped(files[entries["location"]]), int(entries.get("offset", 0))
        length = int(entries.get("length", data.size - offset))
        if not 0 <= offset <= offset + length <= data.size:
            raise InputError(f"its external data {entries['location']!a:.100} is cut short")
        raw = data[offset : offset + length].tobytes()
        tensor = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=raw)
    values = numpy_helper.to_array(tensor)
    return values if values.dtype.isbuiltin == 1 else values.astype(np.float32)


def _external(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _scale_of(name: str) -> str:
    """ONNX Runtime's name for the scale of a weight whose operator does not take one."""
    return name.removesuffix("_quantized") + "_scale"
