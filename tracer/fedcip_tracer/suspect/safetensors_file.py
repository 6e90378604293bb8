"""Maps a safetensors file."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from fedcip_common.errors import InputError
from fedcip_tracer.suspect import limits
from fedcip_tracer.suspect.stored import Stored, dtype_named, mapped

# The library's NumPy interface lacks the narrow floats, so it checks the file and NumPy maps it.
_DTYPES = {
    **{f"{kind}{8 * size}": np.dtype(f"<{kind.lower()}{size}") for kind in "IU" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "BOOL": np.dtype(np.uint8),
}
_NARROW = {"BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}


def _dtype(name: str) -> np.dtype[Any] | None:
    return dtype_named(_NARROW[name]) if name in _NARROW else _DTYPES.get(name)


def read(path: Path) -> dict[str, Stored]:
    data = mapped(path)
    length = int.from_bytes(data[:8].tobytes(), "little")
    limits.require("the size of its header in bytes", length, limits.MAX_HEADER_BYTES)
    try:
        with safe_open(path, "numpy") as file:
            names = file.offset_keys()
        limits.require("the number of its tensors", len(names), limits.MAX_TENSORS)
        header = json.loads(data[8 : 8 + length].tobytes())
    except (SafetensorError, ValueError) as error:
        raise InputError(f"it is a damaged safetensors file ({error!s:.200})") from error
    tensors = {}
    for name in names:
        entry = header[name]
        if not isinstance(entry, dict):
            raise InputError("it is a damaged safetensors file (an entry of its header is not an object)")
        shape, (start, stop) = tuple(entry["shape"]), entry["data_offsets"]
        dtype = _dtype(str(entry["dtype"]))
        if dtype is not None and start < stop and len(shape) <= limits.MAX_AXES:
            values = data[8 + length :][start:stop].view(dtype)
            tensors[name] = Stored(shape, partial(values.reshape, shape))
    return tensors
