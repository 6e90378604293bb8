"""The half of CKKS that needs no key: parameters, encoding and addition. The server has this half only."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tenseal import sealapi

from fedcip_common.ckks import seal
from fedcip_common.ckks.ciphertext import Blob, Ciphertext
from fedcip_common.ckks.packing import DEGREE, PRIMES, SCALE, pack
from fedcip_common.ckks.seal import load, save
from fedcip_common.model.layout import Integers

_KEY_PRIME = 114_689
"""SEAL keeps the last prime for switching keys. No ciphertext has it."""


@cache
def context() -> Any:
    """SEAL itself refuses parameters below 128 bits of security."""
    parameters = sealapi.EncryptionParameters(sealapi.SCHEME_TYPE.CKKS)
    parameters.set_poly_modulus_degree(DEGREE)
    parameters.set_coeff_modulus([sealapi.Modulus(prime) for prime in (*PRIMES, SCALE, _KEY_PRIME)])
    result = sealapi.SEALContext(parameters, True, sealapi.SEC_LEVEL_TYPE.TC128)
    if not result.parameters_set():
        raise RuntimeError("SEAL refuses the CKKS parameters.")
    return result


@cache
def evaluator() -> Any:
    return sealapi.Evaluator(context())


def load_block(blob: Blob) -> Any:
    """Raises ValueError unless it is a block of ours."""
    return seal.load_ciphertext(context(), blob, SCALE)


def plaintext_of(rows: NDArray[np.int64]) -> Any:
    """The multiple of SCALE that has these residues, in SEAL's own NTT form."""
    return seal.plaintext(context(), rows, SCALE)


def encode(values: Integers) -> Any:
    """Up to a block of fixed-point values. Raises OverflowError if one is too large."""
    return plaintext_of(pack(values))


def plus(model: Ciphertext, additions: Iterable[tuple[int, Integers]]) -> Ciphertext:
    """A copy with fixed-point values added to some blocks, whose numbers come in order."""

    def blocks() -> Iterator[Blob]:
        done = 0
        for number, values in additions:
            yield from model.blocks[done:number]
            total, done = load_block(model.blocks[number]), number + 1
            evaluator().add_plain_inplace(total, encode(values))
            yield save(total)
        yield from model.blocks[done:]

    return Ciphertext.of(blocks())


def is_secret_key(blob: bytes) -> bool:
    try:
        load(sealapi.SecretKey(), context(), blob)
    except ValueError:
        return False
    return True


class Sum:
    """A model to which uploads are added one at a time."""

    def __init__(self, model: Ciphertext) -> None:
        self._blocks = [load_block(blob) for blob in model.blocks]

    def add(self, upload: Ciphertext) -> None:
        """Add the whole upload, or raise ValueError and add none of it."""
        if len(upload.blocks) != len(self._blocks):
            raise ValueError(f"it has {len(upload.blocks)} blocks, not {len(self._blocks)}")
        for number, blob in enumerate(upload.blocks):
            try:
                total = load_block(blob)
                evaluator().add_inplace(total, self._blocks[number])
            except (ValueError, RuntimeError) as error:
                for added in range(number):  # Arithmetic modulo the prime is exact, so this undoes it.
                    evaluator().sub_inplace(self._blocks[added], load_block(upload.blocks[added]))
                raise ValueError(str(error)) from error
            self._blocks[number] = total

    def result(self) -> Ciphertext:
        return Ciphertext.of(save(block) for block in self._blocks)
