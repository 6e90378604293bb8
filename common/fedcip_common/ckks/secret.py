"""The half of CKKS that needs the key. Clients and the owner have it; the server never imports it."""

from collections.abc import Callable
from functools import cache, lru_cache
from itertools import chain
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from tenseal import sealapi

from fedcip_common.ckks import seal
from fedcip_common.ckks.ciphertext import Blob, Ciphertext
from fedcip_common.ckks.packing import DEGREE, OFFSET, PRIMES, times_scale, unpack
from fedcip_common.ckks.packing import GarbageError as GarbageError
from fedcip_common.ckks.pool import parallel_map
from fedcip_common.ckks.public import context, encode, evaluator, load_block, plaintext_of
from fedcip_common.ckks.seal import load, save
from fedcip_common.crypto import keys
from fedcip_common.model.layout import BLOCK, Integers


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

    def __reduce__(self) -> tuple[Callable[[bytes], CkksKey], tuple[bytes]]:
        return load_key, (self.serialised,)

    def encrypt(self, steps: Integers, cores: int = 1) -> Ciphertext:
        blocks = [steps[start : start + BLOCK] for start in range(0, steps.size, BLOCK)]
        return Ciphertext.of(parallel_map(self._encrypt_block, blocks, cores))

    def decrypt(self, ciphertext: Ciphertext, size: int, cores: int = 1) -> Integers:
        """The first `size` values, exactly. The noise, which would betray the key, stays here."""
        blobs = [np.frombuffer(blob, np.uint8) for blob in ciphertext.blocks]  # A view cannot be pickled.
        pairs = [blobs[start : start + 2] for start in range(0, len(blobs), 2)]
        steps = np.empty((len(blobs), BLOCK), np.int32)
        for number, block in enumerate(chain.from_iterable(parallel_map(self._decrypt_blocks, pairs, cores))):
            steps[number] = block
        return steps.reshape(-1)[:size]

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
        raise GarbageError("The model decrypts to garbage.") from error
    return times_scale(seal.residues(pair, len(PRIMES)))


@cache
def _offset() -> Any:
    return plaintext_of(np.full((len(PRIMES), DEGREE), OFFSET))


@cache
def _zero_and_one() -> Any:
    """The polynomials 0 and 1, in the shape of a ciphertext."""
    return seal.ciphertext(context(), np.repeat(np.array([0, 1]), (len(PRIMES) + 1) * DEGREE))
