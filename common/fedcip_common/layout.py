"""How a model's tensors are packed end to end on a fixed-point grid.

A *position* is an index into that packing. Tensors that stay with the clients (frozen parameters, integer
buffers and second names of tied weights) have no positions.
"""

from collections.abc import Iterable, Mapping
from functools import cached_property
from math import prod
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fedcip_common.schema import Schema

GRID_BITS = 24
VALUE_BITS = 11
"""A value may be as large as 2**VALUE_BITS times its tensor's scale."""
BLOCK = 4096
"""The number of positions in one ciphertext."""

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]
Weights = dict[str, Floats]


class Tensor(Schema):
    """One entry of the model's state dict."""

    name: str
    shape: tuple[int, ...]
    role: Literal["carrier", "parameter", "statistic", "fixed", "tied"]
    """A carrier is a parameter that holds marks and fingerprints; a statistic is a floating-point buffer."""
    exponent: int = 0
    """The tensor's public scale is 2**exponent."""
    tied_to: str | None = None

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def step(self) -> float:
        """The distance between two values on this tensor's grid."""
        return 2.0 ** (self.exponent - GRID_BITS)

    @property
    def limit(self) -> float:
        return 2.0 ** (self.exponent + VALUE_BITS)


class Layout(Schema):
    """The model's state dict, in order."""

    tensors: tuple[Tensor, ...]

    @cached_property
    def packed(self) -> tuple[Tensor, ...]:
        """The tensors that travel."""
        return tuple(tensor for tensor in self.tensors if tensor.role not in ("fixed", "tied"))

    @cached_property
    def carriers(self) -> tuple[Tensor, ...]:
        return tuple(tensor for tensor in self.tensors if tensor.role == "carrier")

    @cached_property
    def spans(self) -> dict[str, slice]:
        """The positions of each tensor that travels."""
        spans, start = {}, 0
        for tensor in self.packed:
            spans[tensor.name] = slice(start, start + tensor.size)
            start += tensor.size
        return spans

    @property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.packed)

    @property
    def blocks(self) -> int:
        return -(-self.size // BLOCK)

    @property
    def carrier_size(self) -> int:
        return sum(tensor.size for tensor in self.carriers)

    def locate(self, positions: Integers) -> Iterable[tuple[Tensor, NDArray[np.bool_], Integers]]:
        """For each carrier: which of `positions` lie in it, and their flat indices there."""
        for tensor in self.carriers:
            span = self.spans[tensor.name]
            inside = (positions >= span.start) & (positions < span.stop)
            yield tensor, inside, positions[inside] - span.start

    def gather(self, weights: Mapping[str, Floats], positions: Integers) -> Floats:
        """The carriers' values at `positions`, with zero where `weights` lacks the tensor."""
        values = np.zeros(positions.shape, np.float32)
        for tensor, inside, indices in self.locate(positions):
            if tensor.name in weights:
                values[inside] = weights[tensor.name].reshape(-1)[indices]
        return values

    def to_grid(self, weights: Mapping[str, NDArray[np.floating]]) -> Integers:
        """Pack the tensors that travel, in grid steps.

        Rounding is towards zero, so that a sum of rounded updates cannot take a variance below zero.
        """
        grid = np.empty(self.size, np.int64)
        for tensor in self.packed:
            grid[self.spans[tensor.name]] = weights[tensor.name].reshape(-1) / tensor.step
        return grid

    def from_grid(self, grid: Integers) -> Weights:
        return {
            tensor.name: (grid[self.spans[tensor.name]].astype(np.float32) * np.float32(tensor.step)).reshape(
                tensor.shape
            )
            for tensor in self.packed
        }
