"""How a block of fixed-point values lies in the residues of a CKKS plaintext. Pure arithmetic, with no key.

Each of the three primes has a row of residues. A residue holds two values of 30 bits, so adding plaintexts
adds the values. A row's last residue is a weighted sum of its values, which adds up in the same way. Garbage
breaks that sum, and so does a value that has outgrown its 30 bits and carried into its neighbour.
"""

import numpy as np
from numpy.typing import NDArray

from fedcip_common.crypto import keys
from fedcip_common.model.layout import BLOCK, Integers

DEGREE = 8192
PRIMES = (2**60 - 163_839, 2**60 - 98_303, 2**60 - 16_383)
SCALE = 2**16 + 1
"""A fourth prime. Every plaintext is a multiple of it, so noise of up to half its size rounds away."""
LANE_BITS = 30
CAPACITY = 2 ** (LANE_BITS - 1) - 2
"""The largest size of a value, or of a sum."""
OFFSET = (1 + 2**LANE_BITS) * 2 ** (LANE_BITS - 1)
"""Added to a residue, it makes both its values positive."""

_PRIMES = np.array(PRIMES)[:, None]
_WEIGHTS = (keys.stream(bytes(keys.KEY_BYTES), 8 * (DEGREE - 1)).view("<u4") >> 13 | 1).astype(np.int64)
"""Public, and of 19 bits, so that a row's weighted sum fits an int64."""


class GarbageError(Exception):
    """A ciphertext does not hold fixed-point values under this key."""


def pack(values: Integers) -> NDArray[np.int64]:
    """The rows of up to a block of values. Raises OverflowError if one is too large."""
    if values.max() > CAPACITY or values.min() < -CAPACITY:
        raise OverflowError(f"A value of over {CAPACITY:,} steps does not fit a ciphertext.")
    values = values.astype(np.int64, copy=False)
    if values.size < BLOCK:
        values = np.pad(values, (0, BLOCK - values.size))
    lanes = values.reshape(len(PRIMES), 2, DEGREE - 1)
    rows = np.empty((len(PRIMES), DEGREE), np.int64)
    np.add(lanes[:, 1] << LANE_BITS, lanes[:, 0], out=rows[:, :-1])
    rows[:, -1:] = _check(values)
    rows += rows >> 63 & _PRIMES
    return rows


def unpack(rows: NDArray[np.int64]) -> NDArray[np.int32]:
    """A block's values, from rows to which OFFSET has been added."""
    block = np.empty(BLOCK, np.int64)
    lanes = block.reshape(len(PRIMES), 2, DEGREE - 1)
    np.bitwise_and(rows[:, :-1], 2**LANE_BITS - 1, out=lanes[:, 0])
    np.right_shift(rows[:, :-1], LANE_BITS, out=lanes[:, 1])
    block -= 2 ** (LANE_BITS - 1)
    if ((rows[:, -1:] - OFFSET) % _PRIMES != _check(block)).any():
        raise GarbageError("The model decrypts to garbage.")
    return block.astype(np.int32)


def times_scale(rows: NDArray[np.int64]) -> NDArray[np.int64]:
    """Modulo the primes, which lie so near 2**60 that the bits above it fold back as a small multiple."""
    product: NDArray[np.int64] = (rows >> 44) * (2**60 - _PRIMES)
    product += (rows & 2**44 - 1) << 16
    product += rows
    for _ in range(2):
        product -= _PRIMES
        product += product >> 63 & _PRIMES
    return product


def _check(block: Integers) -> Integers:
    sums: Integers = np.einsum("rv,v->r", block.reshape(len(PRIMES), -1), _WEIGHTS)
    return np.asarray(sums[:, None] % _PRIMES)
