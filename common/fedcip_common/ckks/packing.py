"""How a block of fixed-point values lies in the residues of a CKKS plaintext. Pure arithmetic, with no key.

Each of the three primes has a row of residues. A residue holds two *lanes* of 30 bits, or in a block of over
BLOCK values three of 20, so adding plaintexts adds the values. A row's last residue is a weighted sum of its
values, which adds up in the same way. Garbage breaks that sum, and so does a value that has outgrown its lane
and carried into its neighbour.
"""

import numpy as np
from numpy.typing import NDArray

from fedcip_common.crypto import keys
from fedcip_common.model.layout import BLOCK, Integers

DEGREE = 8192
PRIMES = (2**60 - 163_839, 2**60 - 98_303, 2**60 - 16_383)
SCALE = 2**16 + 1
"""A fourth prime. Every plaintext is a multiple of it, so noise of up to half its size rounds away."""
RESIDUE_BITS = 60

_PRIMES = np.array(PRIMES)[:, None]
_UNSIGNED_PRIMES = _PRIMES.astype(np.uint64)
_WEIGHTS = (keys.stream(bytes(keys.KEY_BYTES), 12 * (DEGREE - 1)).view("<u4") >> 13 | 1).astype(np.int64)
"""Public, and of 19 bits, so that a row's weighted sum fits an int64."""


class GarbageError(Exception):
    """A ciphertext does not hold fixed-point values under this key."""


def lanes_for(size: int) -> int:
    """Of a block of so many values."""
    return 2 if size <= BLOCK else 3


def capacity(lanes: int) -> int:
    """The largest size of a value, or of a sum."""
    return (1 << RESIDUE_BITS // lanes - 1) - 2


def offset(lanes: int) -> int:
    """Added to a residue, it makes all its values positive."""
    return sum(1 << (lane + 1) * (RESIDUE_BITS // lanes) - 1 for lane in range(lanes))


def pack(values: Integers) -> NDArray[np.int64]:
    """The rows of a block of values. Raises OverflowError if one is too large."""
    lanes = lanes_for(values.size)
    if max(int(values.max()), -int(values.min())) > capacity(lanes):
        raise OverflowError(f"A value of over {capacity(lanes):,} steps does not fit a ciphertext.")
    block, rows = (
        np.zeros((len(PRIMES), lanes, DEGREE - 1), np.int64),
        np.empty((len(PRIMES), DEGREE), np.int64),
    )
    block.reshape(-1)[: values.size] = values
    rows[:, :-1], rows[:, -1:] = block[:, -1], _check(block)
    for lane in reversed(range(lanes - 1)):
        rows[:, :-1] <<= RESIDUE_BITS // lanes
        rows[:, :-1] += block[:, lane]
    rows += rows >> 63 & _PRIMES
    return rows


def unpack(rows: NDArray[np.int64], size: int) -> NDArray[np.int32]:
    """A block's `size` values, from rows to which the offset has been added."""
    lanes = lanes_for(size)
    block, bits = np.empty((len(PRIMES), lanes, DEGREE - 1), np.int64), RESIDUE_BITS // lanes
    for lane in range(lanes):
        np.right_shift(rows[:, :-1], lane * bits, out=block[:, lane])
    block &= 2**bits - 1
    block -= 2 ** (bits - 1)
    if ((rows[:, -1:] - offset(lanes)) % _PRIMES != _check(block)).any():
        raise GarbageError("The model decrypts to garbage.")
    return block.reshape(-1)[:size].astype(np.int32)


def times_scale(rows: NDArray[np.int64]) -> NDArray[np.int64]:
    """Modulo the primes, which lie so near 2**60 that the bits above it fold back as a small multiple."""
    words = rows.view(np.uint64)
    product, low = words >> 44, words << 20
    product *= 2**60 - _UNSIGNED_PRIMES
    product += words
    product += np.right_shift(low, 4, out=low)
    return reduced(reduced(product, low), low).view(np.int64)


def reduced(rows: NDArray[np.uint64], spare: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """In place, its prime is taken from each residue that has reached it. The others would wrap round."""
    return np.minimum(rows, np.subtract(rows, _UNSIGNED_PRIMES, out=spare), out=rows)


def _check(block: Integers) -> Integers:
    rows = block.reshape(len(PRIMES), -1)
    sums: Integers = np.einsum("rv,v->r", rows, _WEIGHTS[: rows.shape[1]])
    return np.asarray(sums[:, None] % _PRIMES)
