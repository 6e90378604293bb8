"""A tensor in a suspect's file."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
