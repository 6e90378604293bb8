"""Reads the weights that `torch.export.save` wrote: raw storages, and a JSON file that describes them."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

from fedcip_tracer.suspect.stored import Array, dtype_named, mapped, strided

_DTYPES = {
    **dict(enumerate(["uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"], 1)),
    12: "bool",
    13: "bfloat16",
    29: "float8_e4m3fn",
    30: "float8_e5m2",
}


def read(path: Path, locate: Callable[[str], Path]) -> Iterator[tuple[str, Array]]:
    for name, entry in json.loads(path.read_bytes())["config"].items():
        # One that is pickled is a PyTorch file of its own.
        if not entry["use_pickle"] and (tensor := entry["tensor_meta"])["dtype"] in _DTYPES:
            shape, strides = ([each["as_int"] for each in tensor[key]] for key in ("sizes", "strides"))
            data, dtype = mapped(locate(entry["path_name"])), dtype_named(_DTYPES[tensor["dtype"]])
            yield name, strided(data, dtype, tensor["storage_offset"]["as_int"], shape, strides)
