"""The half of CKKS that needs no key: parameters, encoding and addition. The server has this half only."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tenseal import sealapi

from fedcip_common.ckks import compact, seal
from fedcip_common.ckks.ciphertext import Blob, Ciphertext
from fedcip_common.ckks.packing import DEGREE, PRIMES, SCALE, pack
from fedcip_common.ckks.pool import parallel_map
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
    return seal.ciphertext(context(), compact.read(_compacted(blob)), SCALE)


def save_block(ciphertext: Any) -> bytes:
    return compact.write(seal.block_of(seal.save(ciphertext)))


def _compacted(blob: Blob) -> Blob:
    """Version 1 of a checkpoint has its blocks as SEAL saves them."""
    return blob if compact.is_compact(blob) else compact.write(seal.block_of(blob))


def plaintext_of(rows: NDArray[np.int64]) -> Any:
    """The multiple of SCALE that has these residues, in SEAL's own NTT form."""
    return seal.plaintext(context(), rows, SCALE)


def plus(model: Ciphertext, additions: Iterable[tuple[int, Integers]]) -> Iterator[Blob]:
    """Its blocks, with fixed-point values added to some, whose numbers come in order."""
    done = 0
    for number, values in additions:
        yield from map(_compacted, model.blocks[done:number])
        yield compact.plus_plaintext(_compacted(model.blocks[number]), pack(values))
        done = number + 1
    yield from map(_compacted, model.blocks[done:])


def is_secret_key(blob: bytes) -> bool:
    try:
        seal.load(sealapi.SecretKey(), context(), blob)
    except ValueError:
        return False
    return True


def check_upload(upload: Ciphertext, blocks: int) -> None:
    """Raises ValueError unless it can be added to a model of so many blocks."""
    if len(upload.blocks) != blocks:
        raise ValueError(f"it has {len(upload.blocks)} blocks, not {blocks}")
    for blob in upload.blocks:
        if not compact.read(blob).seed:  # Or it could cancel the random half of the sum.
            raise ValueError("it is not freshly encrypted")


def summed(terms: Sequence[Ciphertext], cores: int = 1) -> Iterator[bytes]:
    """The blocks of the sum, of which only a few are in memory at a time."""
    return parallel_map(_sum_of, list(zip(*(each.blocks for each in terms), strict=True)), cores)


def _sum_of(blobs: Iterable[Blob]) -> bytes:
    ciphertexts = map(load_block, blobs)
    total = next(ciphertexts)
    for each in ciphertexts:
        evaluator().add_inplace(total, each)
    return save_block(total)
