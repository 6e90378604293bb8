"""Maps a safetensors file."""

import json
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from fedcip_common.errors import InputError
from fedcip_tracer.suspect import limits
from fedcip_tracer.suspect.stored import Stored

# The library's NumPy interface lacks the narrow floats, so it checks the file and NumPy maps it.
_DTYPES = {
    **{f"{kind}{8 * size}": np.dtype(f"<{kind.lower()}{size}") for kind in "IU" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "BOOL": np.dtype(np.uint8),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
}


def read(path: Path) -> dict[str, Stored]:
    data = np.asarray(np.memmap(path, mode="r"))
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
        if str(entry["dtype"]) in _DTYPES and start < stop and len(shape) <= limits.MAX_AXES:
            values = data[8 + length :][start:stop].view(_DTYPES[entry["dtype"]])
            tensors[name] = Stored(shape, partial(values.reshape, shape))
    return tensors
