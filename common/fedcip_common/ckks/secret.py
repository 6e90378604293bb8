"""The half of CKKS that needs the key. Clients and the owner have it; the server never imports it."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import batched, chain
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from tenseal import sealapi

from fedcip_common.ckks import seal
from fedcip_common.ckks.ciphertext import Blob, Ciphertext
from fedcip_common.ckks.compact import Block
from fedcip_common.ckks.packing import DEGREE, PRIMES, lanes_for, offset, pack, times_scale, unpack
from fedcip_common.ckks.packing import GarbageError as GarbageError
from fedcip_common.ckks.pool import parallel_map
from fedcip_common.ckks.public import context, evaluator, load_block, plaintext_of, save_block
from fedcip_common.ckks.seal import load, save
from fedcip_common.crypto import keys
from fedcip_common.model.layout import Integers, Layout, Weights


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

    def encrypt(self, steps: Integers, blocks: Sequence[slice], cores: int = 1) -> Iterator[bytes]:
        return parallel_map(self._encrypt_block, [steps[block] for block in blocks], cores)

    def decrypt(self, ciphertext: Ciphertext, blocks: Sequence[slice], cores: int = 1) -> Integers:
        """The values, exactly. The noise, which would betray the key, stays here."""
        if len(ciphertext.blocks) != len(blocks):
            raise ValueError("it is not of the model's size")
        jobs = [(blob, each.stop - each.start) for blob, each in zip(ciphertext.blocks, blocks, strict=True)]
        pairs = parallel_map(self._decrypt_blocks, list(batched(jobs, 2, strict=False)), cores)
        steps = np.empty(blocks[-1].stop, np.int32)
        for block, values in zip(blocks, chain.from_iterable(pairs), strict=True):
            steps[block] = values
        return steps

    def weights(self, ciphertext: Ciphertext, layout: Layout, cores: int = 1) -> Weights:
        return layout.from_steps(self.decrypt(ciphertext, layout.blocks, cores))

    def _encrypt_block(self, values: Integers) -> bytes:
        """Symmetric encryption, in which a seed stands for the random half of the ciphertext."""
        return save_block(self._encryptor.encrypt_symmetric(plaintext_of(pack(values))))

    def _decrypt_blocks(self, pair: Sequence[tuple[Blob, int]]) -> list[NDArray[np.int32]]:
        """One or two, each with its number of values."""
        noisy = [self._open(blob, lanes_for(size)) for blob, size in pair]
        clean = _without_noise(noisy[0], noisy[-1])
        return [unpack(rows, size) for rows, (_, size) in zip(clean, pair, strict=False)]

    def _open(self, blob: Blob, lanes: int) -> Any:
        block, plaintext = load_block(blob), sealapi.Plaintext()
        try:
            evaluator().add_plain_inplace(block, _offset(lanes))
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
def _offset(lanes: int) -> Any:
    return plaintext_of(np.full((len(PRIMES), DEGREE), offset(lanes)))


@cache
def _zero_and_one() -> Any:
    """The polynomials 0 and 1, in the shape of a ciphertext."""
    polynomials = np.arange(2, dtype=np.uint64).repeat((len(PRIMES) + 1) * DEGREE)
    return seal.ciphertext(context(), Block(polynomials, b""), 1.0)
