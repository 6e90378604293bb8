"""The half of CKKS that needs the key. Clients and the owner have it; the server never imports it."""

import struct
from collections.abc import Callable
from functools import cache, lru_cache
from itertools import chain
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from tenseal import sealapi

from fedcip_common import keys
from fedcip_common.ciphertext import Blob, Ciphertext
from fedcip_common.ckks_public import context, encode, evaluator, load_block, plaintext_of
from fedcip_common.cores import spread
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

    def __reduce__(self) -> tuple[Callable[[bytes], "CkksKey"], tuple[bytes]]:
        return load_key, (self.serialised,)

    def encrypt(self, grid: Integers, cores: int = 1) -> Ciphertext:
        blocks = [grid[start : start + BLOCK] for start in range(0, grid.size, BLOCK)]
        return Ciphertext.of(spread(self._encrypt_block, blocks, cores))

    def decrypt(self, ciphertext: Ciphertext, size: int, cores: int = 1) -> Integers:
        """The first `size` values, exactly. The noise, which would betray the key, stays here."""
        blobs = [np.frombuffer(blob, np.uint8) for blob in ciphertext.blocks]  # A view cannot be pickled.
        pairs = [blobs[start : start + 2] for start in range(0, len(blobs), 2)]
        grid = np.empty((len(blobs), BLOCK), np.int32)
        for number, block in enumerate(chain.from_iterable(spread(self._decrypt_blocks, pairs, cores))):
            grid[number] = block
        return grid.reshape(-1)[:size]

    def _encrypt_block(self, values: Integers) -> bytes:
        """Symmetric encryption, in which a seed stands for the random half of the ciphertext."""
        return save(self._encryptor.encrypt_symmetric(encode(values)))

    def _decrypt_blocks(self, blobs: list[NDArray[np.uint8]]) -> list[NDArray[np.int32]]:
        """One or two."""
        noisy = [self._open(blob.data) for blob in blobs]
        return [unpack(rows) for rows in _without_noise(noisy[0], noisy[-1])[: len(blobs)]]

    def _open(self, blob: Blob) -> Any:
        block, plaintext = load_block(blob), sealapi.Plaintext()
        try:
            evaluator().add_plain_inplace(block, _offset())
        except RuntimeError as error:
            raise ValueError(str(error)) from error
        self._decryptor.decrypt(block, plaintext)
        return plaintext


@lru_cache(maxsize=1)
def load_key(serialised: bytes) -> CkksKey:
    """A process that serves round after round loads its key once."""
    return CkksKey(serialised)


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
