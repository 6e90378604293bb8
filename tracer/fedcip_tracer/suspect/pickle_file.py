"""Finds the tensors and arrays in a pickle: a checkpoint, a whole module, or TorchScript's data."""

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from fedcip_common.errors import InputError
from fedcip_tracer.suspect import limits, unpickling
from fedcip_tracer.suspect.files import is_model_file
from fedcip_tracer.suspect.stored import Array, dequantise, dtype_named, mapped, strided
from fedcip_tracer.suspect.unpickling import Call, as_bytes

_STREAM = 0x1950A86A20F9469CFC6C
"""With this `torch.save` began its files before it wrote archives: five pickles, then the storages."""
_STORAGES = {
    "float64": ("Double",),
    "float32": ("Float",),
    "float16": ("Half",),
    "bfloat16": ("BFloat16",),
    "int64": ("Long",),
    "int32": ("Int", "QInt32"),
    "int16": ("Short",),
    "int8": ("Char", "QInt8"),
    "uint8": ("Byte", "QUInt8", "Bool", "Untyped"),
    "complex64": ("ComplexFloat",),
    "complex128": ("ComplexDouble",),
}
_DTYPES = {f"{name}Storage": dtype for dtype, names in _STORAGES.items() for name in names}
_BYTES = "_codecs.encode"
_UNNAMED = ("_modules", "_parameters", "_buffers")


@dataclass(frozen=True)
class _Storage:
    dtype: np.dtype[Any]
    read: Callable[[], Array]
    """Its bytes."""


def read(path: Path, locate: Callable[[str], Path]) -> Iterator[tuple[str, Array]]:
    """`locate` finds a storage that lies outside the pickle."""
    with path.open("rb") as file:
        while file.peek(1)[:1] == b"\x80":
            yield from _walk(_load(file, locate), "")


def read_npy(path: Path, name: str) -> Iterator[tuple[str, Array]]:
    """An array of objects is a pickle."""
    with path.open("rb") as file:
        header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        if (dtype := header(file)[2]).hasobject:
            yield from _walk(_load(file), name)
        elif dtype.kind in "biuf":
            yield name, npy.open_memmap(path, "r")


def _load(file: IO[bytes], locate: Callable[[str], Path] | None = None) -> Any:
    inline, types = dict[str, Array](), dict[str, np.dtype[Any]]()

    def resolve(saved: Any) -> object:
        if saved[0] != "storage":
            return saved[1]  # A module's class, with its source.
        key, dtype = saved[2], dtype_named(_DTYPES[saved[1].name.rpartition(".")[2]])
        types[key] = dtype
        if locate and not is_stream:
            return _Storage(dtype, partial(mapped, locate(key)))
        start = saved[5][1] * dtype.itemsize if saved[5] else 0
        return _Storage(dtype, lambda: inline[key][start:])

    is_stream = False
    content = unpickling.load(file, resolve)
    if is_stream := isinstance(content, int) and content == _STREAM:
        *_, content, keys = (unpickling.load(file, resolve) for _ in range(4))
        for key in keys:
            size = int.from_bytes(file.read(8), "little") * types[key].itemsize
            inline[key] = np.frombuffer(file.read(size), np.uint8)
            if inline[key].size < size:
                raise ValueError("it is cut short")
    return content


def _walk(content: Any, root: str) -> Iterator[tuple[str, Array]]:
    pending, seen = [(root, content)], dict[int, object]()
    while pending:
        name, value = pending.pop()
        if isinstance(value, _Storage):  # Of a tensor that is built in some unknown way.
            yield name, value.read().view(value.dtype).real
        if isinstance(value, bytes | bytearray) or (isinstance(value, Call) and value.name == _BYTES):
            if id(value) not in seen and is_model_file(held := as_bytes(value)):
                yield name, np.frombuffer(held, np.uint8)
            seen[id(value)] = value
            continue
        if not isinstance(value, Call | dict | list | tuple | set | frozenset) or id(value) in seen:
            continue
        if isinstance(value, Call) and (values := _array(value)) is not None:
            if values.dtype.kind in "biufV" and not values.dtype.fields:
                yield name, values
            continue
        seen[id(value)] = value
        if (values := _listed(value)) is not None:
            yield name, values
            continue
        pending += [(_joined(name, key), item) for key, item in _children(name, value)][::-1]


def _listed(value: Any) -> Array | None:
    """A matrix that was saved as lists of numbers."""
    first, depth = value, 0
    while isinstance(first, list) and first and depth <= limits.MAX_AXES:
        first, depth = first[0], depth + 1
    if depth > 1 and isinstance(first, float):
        with suppress(ValueError, TypeError):
            return np.array(value, np.float32)
    return None


def _children(name: str, value: Any) -> Iterable[tuple[Any, Any]]:
    match value:
        case Call(name="collections.OrderedDict", arguments=(list(pairs),)):  # As Python 2 wrote it.
            return pairs
        case Call(name="torch._tensor._rebuild_from_type_v2", arguments=(rebuild, _, arguments, state)):
            return [(None, rebuild(*arguments)), (None, state)]
        case Call():
            return [*((None, each) for each in (*value.arguments, value.state)), *value.items]
        case dict():
            return value.items()
        case (weight, bias) if name.endswith("_packed_params._packed_params"):
            return [("weight", weight), ("bias", bias)]
    return enumerate(value)


def _joined(name: str, key: Any) -> str:
    if not isinstance(key, str | int) or key in _UNNAMED:
        return name
    return f"{name[-1000:].removesuffix('._packed_params._packed_params')}.{key}".removeprefix(".")


def _array(call: Call) -> Array | None:
    """What the call would have made, if it is one of those with which torch and NumPy write their values."""
    match call.name.rpartition(".")[2], call.arguments:
        case "_rebuild_tensor" | "_rebuild_tensor_v2", (storage, offset, shape, strides, *_):
            storage = _storage(storage)
            return strided(storage.read(), storage.dtype, offset, shape, strides)
        case "_rebuild_tensor_v3", (storage, offset, shape, strides, _, _, dtype, *_):
            dtype = dtype_named(dtype.name.removeprefix("torch."))
            return strided(_storage(storage).read(), dtype, offset, shape, strides)
        case "_rebuild_qtensor", (storage, offset, shape, strides, (_, scale, zero_point, *axis), *_):
            storage = _storage(storage)
            values = strided(storage.read(), storage.dtype, offset, shape, strides)
            return dequantise(values, _numbers(scale), _numbers(zero_point), *axis)
        case "_rebuild_sparse_tensor", (layout, parts):
            return _dense(layout.arguments[0], parts)
        case "_reconstruct", _ if call.name.startswith("numpy") and not isinstance(call.state[-1], list):
            _, shape, dtype, is_fortran, data = call.state
            return _from_bytes(data, dtype, shape, "F" if is_fortran else "C")
        case "_frombuffer", (data, dtype, shape, order, *_):
            return _from_bytes(data, dtype, shape, order)
    return None


def _storage(value: Any) -> _Storage:
    """Outside `torch.save`, each storage is pickled as a little file."""
    storage = _load(io.BytesIO(as_bytes(value))) if isinstance(value, Call) else value
    if not isinstance(storage, _Storage):
        raise ValueError("a tensor has no storage")
    return storage


def _numbers(value: Any) -> Array:
    return np.asarray(_array(value) if isinstance(value, Call) else value)


def _from_bytes(data: Any, dtype: Call, shape: Any, order: Any) -> Array:
    kind = np.dtype(str(dtype.arguments[0])).newbyteorder(dtype.state[1])
    if kind.kind not in "biuf":
        return np.empty(0)
    return np.frombuffer(as_bytes(data), kind).reshape(shape, order=order).astype(kind.newbyteorder("="))


def _dense(layout: str, parts: Any) -> Array:
    if layout == "torch.sparse_coo":
        indices, values, size = tuple(_numbers(parts[0])), _numbers(parts[1]), parts[2]
    elif layout in ("torch.sparse_csr", "torch.sparse_csc"):
        starts, others, values = map(_numbers, parts[:3])
        lines, size = np.repeat(np.arange(len(starts) - 1), np.diff(starts)), parts[3]
        indices = (lines, others) if layout.endswith("r") else (others, lines)
    else:
        raise InputError(f"it has a tensor in the layout {layout!a:.30}, which cannot be read")
    dense = np.zeros(size.arguments[0] if isinstance(size, Call) else size, np.float32)
    np.add.at(dense, indices, values.astype(np.float32))
    return dense
