"""The half of CKKS that needs the key. Clients and the owner have it; the server never imports it."""

import struct
from functools import cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from tenseal import sealapi

from fedcip_common import keys
from fedcip_common.ciphertext import Blob, Ciphertext
from fedcip_common.ckks_public import context, encode, evaluator, load_block, plaintext_of
from fedcip_common.layout import BLOCK, Integers
from fedcip_common.packing import DEGREE, OFFSET, PRIMES, times_scale, unpack
from fedcip_common.packing import OffGridError as OffGridError
from fedcip_common.seal_files import fields_of, framed, load, save


class CkksKey:
    def __init__(self, serialised: bytes) -> None:
        self.serialised = serialised
        self.id = keys.digest(b"fedcip/1/key-id\n" + serialised)[:16]
        secret = load(sealapi.SecretKey(), context(), serialised)
        self._encryptor = sealapi.Encryptor(context(), secret)
        self._decryptor = sealapi.Decryptor(context(), secret)

    @classmethod
    def generate(cls) -> Self:
        return cls(save(sealapi.KeyGenerator(context()).secret_key()))

    def encrypt(self, grid: Integers) -> Ciphertext:
        """Symmetric encryption, in which a seed stands for the random half of each ciphertext."""
        return Ciphertext.of(
            save(self._encryptor.encrypt_symmetric(encode(grid[start : start + BLOCK])))
            for start in range(0, grid.size, BLOCK)
        )

    def decrypt(self, ciphertext: Ciphertext, size: int) -> Integers:
        """The first `size` values, exactly. The noise, which would betray the key, stays here."""
        grid = np.empty((len(ciphertext.blocks), BLOCK), np.int64)
        for start in range(0, len(grid), 2):
            two = slice(start, start + 2)
            noisy = [self._open(blob) for blob in ciphertext.blocks[two]]
            for rows, block in zip(_without_noise(noisy[0], noisy[-1]), grid[two], strict=False):
                unpack(rows, block)
        return grid.reshape(-1)[:size]

    def _open(self, blob: Blob) -> Any:
        block, plaintext = load_block(blob), sealapi.Plaintext()
        try:
            evaluator().add_plain_inplace(block, _offset())
        except RuntimeError as error:
            raise ValueError(str(error)) from error
        self._decryptor.decrypt(block, plaintext)
        return plaintext


def _without_noise(first: Any, second: Any) -> NDArray[np.int64]:
    """The rows of two plaintexts, each rounded to the nearest multiple of SCALE.

    Rescaling divides by SCALE and rounds. SEAL offers it only for a ciphertext, which is any two polynomials.
    """
    pair = sealapi.Ciphertext()
    try:
        evaluator().multiply_plain(_zero_and_one(), second, pair)
        evaluator().add_plain_inplace(pair, first)
        evaluator().rescale_to_next_inplace(pair)
    except RuntimeError as error:  # SEAL refuses a polynomial of zeros, which is no block of ours.
        raise OffGridError("The model decrypts off the grid.") from error
    count = 2 * len(PRIMES) * DEGREE
    quotients = np.frombuffer(fields_of(save(pair))[-8 * count :], np.int64).reshape(2, len(PRIMES), DEGREE)
    return times_scale(quotients)


@cache
def _offset() -> Any:
    return plaintext_of(np.full((len(PRIMES), DEGREE), OFFSET))


@cache
def _zero_and_one() -> Any:
    """The polynomials 0 and 1, in the shape of a ciphertext."""
    primes = len(PRIMES) + 1
    residues = np.repeat(np.array([0, 1]), primes * DEGREE)
    fields = struct.pack("<4Q?3QdQ", *context().first_parms_id(), True, 2, DEGREE, primes, 1.0, 1)
    array = framed(struct.pack("<Q", residues.size), residues.tobytes())
    return load(sealapi.Ciphertext(), context(), *framed(fields, *array))
