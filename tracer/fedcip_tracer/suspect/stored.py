"""A tensor in a suspect's file, and how stored bytes become its values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcip_common import files
from fedcip_common.model.layout import Floats
from fedcip_tracer.suspect import limits

Array = NDArray[Any]


@dataclass(frozen=True)
class Stored:
    """Values are read on demand, so a large model of another architecture costs no memory."""

    shape: tuple[int, ...]
    raw: Callable[[], Array]

    def read(self) -> Floats:
        """The values, with zero for any that is not finite or absurdly large."""
        with np.errstate(all="ignore"):
            values = self.raw().astype(np.float32, order="C")
            values[~(np.abs(values) <= limits.MAX_VALUE)] = 0
        return values


def dequantise(values: Array, scale: Array, zero_point: Array, axis: int = 0) -> Floats:
    """Scales and zero points may be one for all, one for each index of `axis`, or one for each block."""

    def spread(factor: Array) -> Array:
        factor = factor.astype(np.float32)
        if factor.size == 1:
            return factor.reshape(())
        if factor.ndim == 1:
            return factor.reshape(-1, *[1] * (values.ndim - axis % values.ndim - 1))
        for dim, (length, blocks) in enumerate(zip(values.shape, factor.shape, strict=True)):
            if 1 < blocks < length:
                factor = factor.take(np.arange(length) // -(-length // blocks), dim)
        return factor

    result = values.astype(np.float32)
    result -= spread(zero_point)
    result *= spread(scale)
    return result


def unpack_bits(packed: Array, bits: int) -> Array:
    """The whole numbers that lie end to end along the last axis, the first in the lowest bits."""
    data = np.ascontiguousarray(packed).view(np.uint8)
    if bits in (2, 4, 8):
        values = (data[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
    else:
        single = np.unpackbits(data, axis=-1, bitorder="little")
        values = np.packbits(single.reshape(*data.shape[:-1], -1, bits), axis=-1, bitorder="little")
    return np.reshape(values, (*data.shape[:-1], -1))


def dtype_named(name: str) -> np.dtype[Any]:
    """By torch's name for it."""
    if not name.startswith(("bfloat", "float8")):
        return np.dtype(name)
    import ml_dtypes  # Takes longer to load than all the rest.

    scalar: type[np.generic] = getattr(ml_dtypes, name)
    return np.dtype(scalar)


def mapped(path: Path) -> Array:
    """The file's bytes."""
    return np.frombuffer(files.mapped(path), np.uint8)


def strided(
    data: Array, dtype: np.dtype[Any], offset: int, shape: Sequence[int], strides: Sequence[int]
) -> Array:
    """A tensor within a storage's bytes. The offset and the strides count values, as torch's do."""
    if 0 in shape:
        return np.empty(0, dtype)
    last = offset + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    if min(offset, *shape, *strides, 0) < 0 or (last + 1) * dtype.itemsize > data.size:
        raise ValueError("a tensor reaches past its storage")
    size = dtype.itemsize
    return np.ndarray(shape, dtype, data, offset * size, [stride * size for stride in strides])
