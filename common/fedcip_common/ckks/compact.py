"""A block's bytes as they are sent and stored, in an eighth less than SEAL's own compression takes.

A polynomial has three rows of 60 bits and one of 17. Each word of the first three also holds four bits of the
last row, whose other five take a byte. A *seeded* block is one polynomial and the seed of the other. A
*whole* block is both polynomials.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedcip_common.ckks.ciphertext import Blob
from fedcip_common.ckks.packing import DEGREE, PRIMES, SCALE, reduced

SEED_BYTES = 64
_WORD_BYTES = 8 * len(PRIMES) * DEGREE
_POLYNOMIAL_BYTES = _WORD_BYTES + DEGREE
SEEDED_BYTES, WHOLE_BYTES = _POLYNOMIAL_BYTES + SEED_BYTES, 2 * _POLYNOMIAL_BYTES
_LOW = 2**60 - 1
_MODULI = np.array([*PRIMES, SCALE], np.uint64)


class Block(NamedTuple):
    polynomials: NDArray[np.uint64]
    """One or two, each with a row of residues for each prime."""
    seed: bytes


def is_compact(blob: Blob) -> bool:
    return len(blob) in (SEEDED_BYTES, WHOLE_BYTES)


def write(block: Block) -> bytes:
    pieces = []
    for rows in block.polynomials:
        words, last = np.empty((len(PRIMES), DEGREE), np.uint64), rows[-1]
        for number, word in enumerate(words):
            np.bitwise_or(rows[number], last >> 4 * number << 60, out=word)
        pieces += [words.data, (last >> 12).astype(np.uint8).data]
    return b"".join([*pieces, block.seed])


def read(blob: Blob) -> Block:
    """Raises ValueError unless every residue is below its prime."""
    if not is_compact(blob):
        raise ValueError("it is not a ciphertext of this scheme")
    count = len(blob) // _POLYNOMIAL_BYTES
    polynomials = np.empty((count, len(PRIMES) + 1, DEGREE), np.uint64)
    for start, rows in zip(range(0, len(blob), _POLYNOMIAL_BYTES), polynomials, strict=False):
        rows[:-1] = _words(blob, start)
        rows[-1] = np.frombuffer(blob, np.uint8, DEGREE, start + _WORD_BYTES)
        for words in rows[-2::-1]:
            rows[-1] <<= 4
            rows[-1] |= words >> 60
        rows[:-1] &= _LOW
        if (rows.max(1) >= _MODULI).any():
            raise ValueError("it has a residue beyond its prime")
    return Block(polynomials, bytes(blob[count * _POLYNOMIAL_BYTES :]))


def plus_plaintext(blob: Blob, rows: NDArray[np.int64]) -> bytes:
    """As SEAL's `add_plain` of a multiple of SCALE, which changes three rows of the first polynomial."""
    words = _words(blob, 0).copy()
    total = words & _LOW
    words ^= total
    total += rows.view(np.uint64)
    words |= reduced(total, np.empty_like(total))
    return b"".join([words.data, memoryview(blob)[_WORD_BYTES:]])


def _words(blob: Blob, start: int) -> NDArray[np.uint64]:
    return np.frombuffer(blob, "<u8", len(PRIMES) * DEGREE, start).reshape(len(PRIMES), DEGREE)
