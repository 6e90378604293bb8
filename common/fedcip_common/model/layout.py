"""How a model's tensors are packed end to end in fixed point.

A *position* is an index into that packing. Tensors that stay with the clients (frozen parameters, integer
buffers and second names of tied weights) have no positions. A *wide* tensor has a second position for each
value, after all the tensors, which holds what its step leaves over. *Narrow* tensors come first. Their steps
are so coarse that half as many again fit a block.
"""

from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import pairwise
from math import prod
from types import ModuleType
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fedcip_common.schema import Schema

FRACTION_BITS = 20
NARROW_FRACTION_BITS = 10
VALUE_BITS = 8
"""A value may be as large as 2**VALUE_BITS times its tensor's scale."""
REMAINDER_BITS = 12
"""The extra precision of a wide tensor. Remainders of this size can be added MAX_ADDITIONS times."""
BLOCK = 6 * 8191
NARROW_BLOCK = 9 * 8191
"""The most positions that one ciphertext holds."""

Floats = NDArray[np.float32]
Integers = NDArray[np.signedinteger]
Weights = dict[str, Floats]


class Tensor(Schema):
    """One entry of the model's state dict."""

    name: str
    shape: tuple[int, ...]
    role: Literal["carrier", "parameter", "statistic", "fixed", "tied"]
    """A carrier is a parameter that holds fingerprints; a statistic is a floating-point buffer."""
    main: bool = True
    """Whether a carrier is one of the large ones that hold the marks and the stamp."""
    exponent: int = 0
    """The tensor's public scale is 2**exponent."""
    wide: bool = False
    narrow: bool = False
    tied_to: str | None = None

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def step(self) -> float:
        """The distance between two values of this tensor."""
        return 2.0 ** (self.exponent - (NARROW_FRACTION_BITS if self.narrow else FRACTION_BITS))

    @property
    def precision(self) -> float:
        """The step, or the finer one of a wide tensor's remainders."""
        return self.step / 2**REMAINDER_BITS if self.wide else self.step

    @property
    def limit(self) -> float:
        return 2.0 ** (self.exponent + VALUE_BITS)

    def in_two(self, values: Any, library: ModuleType = np) -> tuple[Any, Any]:
        """A wide tensor's steps and remainders. `values` are in float64, and of NumPy or torch.

        Rounding is towards zero, so that a sum of rounded updates cannot take a variance below zero.
        """
        fine = library.trunc(values / self.precision)
        steps = library.round(fine / 2**REMAINDER_BITS)
        return steps, fine - steps * 2**REMAINDER_BITS


class Layout(Schema):
    """The model's state dict, in order."""

    tensors: tuple[Tensor, ...]
    most_blocks: int | None = 22
    """That a fingerprint covers. Version 1 of the terms had this limit, and later ones have none."""

    @cached_property
    def packed(self) -> tuple[Tensor, ...]:
        """The tensors that travel."""
        return tuple(tensor for tensor in self.tensors if tensor.role not in ("fixed", "tied"))

    @cached_property
    def carriers(self) -> tuple[Tensor, ...]:
        return tuple(tensor for tensor in self.tensors if tensor.role == "carrier")

    @cached_property
    def main_carriers(self) -> tuple[Tensor, ...]:
        return tuple(tensor for tensor in self.carriers if tensor.main)

    @cached_property
    def spans(self) -> dict[str, slice]:
        """The positions of each tensor that travels."""
        return _end_to_end(sorted(self.packed, key=lambda tensor: not tensor.narrow), 0)

    @cached_property
    def remainders(self) -> dict[str, slice]:
        """The second positions of each wide tensor."""
        return _end_to_end((tensor for tensor in self.packed if tensor.wide), self.values)

    @property
    def values(self) -> int:
        """How many values travel."""
        return sum(tensor.size for tensor in self.packed)

    @property
    def size(self) -> int:
        """The number of positions."""
        return self.values + sum(tensor.size for tensor in self.packed if tensor.wide)

    @cached_property
    def blocks(self) -> list[slice]:
        return blocks_of(self.size, sum(tensor.size for tensor in self.packed if tensor.narrow))

    @property
    def main_size(self) -> int:
        return sum(tensor.size for tensor in self.main_carriers)

    def locate(self, positions: Integers) -> Iterable[tuple[Tensor, NDArray[np.bool_], Integers]]:
        """For each main carrier: which of `positions` lie in it, and their flat indices there."""
        for tensor in self.main_carriers:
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

    def to_steps(self, weights: Mapping[str, NDArray[np.floating]]) -> Integers:
        """Pack the tensors that travel, in steps."""
        packed = np.empty(self.size, np.int64)
        for tensor in self.packed:
            values, span = weights[tensor.name].reshape(-1), self.spans[tensor.name]
            if tensor.wide:
                packed[span], packed[self.remainders[tensor.name]] = tensor.in_two(values.astype(np.float64))
            else:
                packed[span] = np.rint(values / tensor.step)
        return packed

    def from_steps(self, packed: Integers) -> Weights:
        weights = {}
        for tensor in self.packed:
            steps = packed[self.spans[tensor.name]]
            if tensor.wide:
                steps = (steps.astype(np.int64) << REMAINDER_BITS) + packed[self.remainders[tensor.name]]
            weights[tensor.name] = np.multiply(steps, tensor.precision, dtype=np.float32).reshape(
                tensor.shape
            )
        return weights


def blocks_of(size: int, narrow: int = 0) -> list[slice]:
    """The positions that each ciphertext holds, if the first `narrow` of them are narrow."""
    if narrow % NARROW_BLOCK <= BLOCK:  # The last few share a block with the others.
        narrow -= narrow % NARROW_BLOCK
    starts = [*range(0, narrow, NARROW_BLOCK), *range(narrow, size, BLOCK), size]
    return [slice(*each) for each in pairwise(starts)]


def _end_to_end(tensors: Iterable[Tensor], start: int) -> dict[str, slice]:
    return {tensor.name: slice(start, start := start + tensor.size) for tensor in tensors}
