"""Reads the format that `torch.save` had before its archives, which torch's restricted loader refuses.

It is five pickles and then the storages. The pickles can name nothing but the few things below.
"""

import pickle
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, BinaryIO

import torch

_STORAGES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}


def _tensor(storage: torch.Tensor, offset: int, shape: Any, strides: Any, *_: object) -> torch.Tensor:
    return torch.as_strided(storage, shape, strides, offset)


_KNOWN = {
    "collections.OrderedDict": OrderedDict,
    "_codecs.encode": lambda *_: b"",  # Bytes, as in a NumPy scalar, hold no weights.
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    **{f"torch{place}.{name}Storage": dtype for name, dtype in _STORAGES.items() for place in ("", ".cuda")},
}


def load(file: BinaryIO, stand_ins: Mapping[str, type]) -> object:
    storages, known = dict[str, torch.Tensor](), {**_KNOWN, **stand_ins}

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if f"{module}.{name}" not in known:
                raise pickle.UnpicklingError(f"GLOBAL {module}.{name}")
            return known[f"{module}.{name}"]

        def persistent_load(self, saved: Any) -> torch.Tensor:
            _, dtype, key, _, size, view = saved
            if key not in storages:
                storages[key] = torch.empty(size, dtype=dtype)
            return storages[key][view[1] :] if view else storages[key]

    *_, content, keys = (Unpickler(file, encoding="latin1").load() for _ in range(5))
    for key in keys:
        values = storages.pop(key).view(torch.uint8).numpy()
        file.seek(8, 1)
        if file.readinto(values) != values.size:  # type: ignore[attr-defined]
            raise ValueError("it is cut short")
    if storages:
        raise ValueError("it lacks some of its tensors")
    return content
