"""The process that runs an ONNX file: `runner PATH DESCRIPTOR`. It has ONNX Runtime's own operators alone."""

import sys
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import safetensors.numpy

from fedcip_common.errors import InputError
from fedcip_tracer.suspect import limits, onnx_file
from fedcip_tracer.suspect.caps import Caps, cap_time
from fedcip_tracer.suspect.files import beside, lacking, require_size
from fedcip_tracer.suspect.stored import Array


def _run(
    session: onnxruntime.InferenceSession, types: Mapping[str, int], given: Mapping[str, Array]
) -> Array:
    """A lone input may have any name. A graph that was exported for one size of batch gets that size."""
    wanted, count = session.get_inputs(), len(next(iter(given.values())))
    if len(given) == len(wanted) == 1:
        given = {wanted[0].name: next(iter(given.values()))}
    if missing := [each.name for each in wanted if each.name not in given]:
        raise InputError(f"it takes {missing[0]!r}, which the federation's model does not")
    size = wanted[0].shape[0] if isinstance(wanted[0].shape[0], int) else count
    outputs = []
    for start in range(0, count, size):
        rows = np.arange(start, start + size) % count
        inputs = {
            each.name: given[each.name][rows].astype(onnx.helper.tensor_dtype_to_np_dtype(types[each.name]))
            for each in wanted
        }
        outputs.append(session.run([session.get_outputs()[0].name], inputs)[0])
    return np.concatenate(outputs)[:count]


def main(path: Path, connection: Connection) -> None:
    try:
        (caps := Caps()).allow(path.stat().st_size)
        model, files = onnx_file.Model(path), [path]
        for name in model.external:
            if (file := beside(path, name)) is None:
                raise lacking(name)
            files.append(file)
        caps.allow(size := require_size(files))
        types = {each.name: each.type.tensor_type.elem_type for each in model.graph.input}
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        output: Array = np.zeros(1)
        while True:
            connection.send_bytes(safetensors.numpy.save({"output": output}))
            inputs = safetensors.numpy.load(connection.recv_bytes())
            cap_time(limits.runner_seconds(size))
            output = _run(session, types, inputs)
    except EOFError:
        pass
    except Exception as error:  # A damaged or hostile graph raises all kinds.
        cause = " ".join(str(error).split()) or type(error).__name__
        connection.send_bytes(
            safetensors.numpy.save({"refusal": np.frombuffer(ascii(cause[:300])[1:-1].encode(), np.uint8)})
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Connection(int(sys.argv[2])))
