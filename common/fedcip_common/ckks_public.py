"""The half of CKKS that needs no key: parameters, encoding and addition. The server has this half only."""

import os
import threading
import weakref
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from tenseal import sealapi

from fedcip_common.ciphertext import Blob, Ciphertext
from fedcip_common.layout import BLOCK, Integers

PRIME_BITS = 60
STEP = 2.0**21
"""The scale of one grid step, which makes 2**45 for a value of 1."""


@cache
def context() -> Any:
    """Degree 4096 and one prime. SEAL itself refuses parameters below 128 bits of security."""
    parameters = sealapi.EncryptionParameters(sealapi.SCHEME_TYPE.CKKS)
    parameters.set_poly_modulus_degree(BLOCK)
    parameters.set_coeff_modulus(sealapi.CoeffModulus.Create(BLOCK, [PRIME_BITS]))
    result = sealapi.SEALContext(parameters, False, sealapi.SEC_LEVEL_TYPE.TC128)
    if not result.parameters_set():
        raise RuntimeError("SEAL refuses the CKKS parameters.")
    return result


@cache
def encoder() -> Any:
    return sealapi.CKKSEncoder(context())


@cache
def _evaluator() -> Any:
    return sealapi.Evaluator(context())


class _Scratch:
    """SEAL saves and loads by path only, so bytes pass through a file that lives in memory."""

    def __init__(self) -> None:
        self.descriptor = os.memfd_create("fedcip")
        self.path = f"/proc/self/fd/{self.descriptor}"
        weakref.finalize(self, os.close, self.descriptor)


@cache
def _scratch_of(process: int) -> threading.local:
    return threading.local()


def _scratch() -> _Scratch:
    local = vars(_scratch_of(os.getpid()))
    scratch: _Scratch = local.get("scratch") or local.setdefault("scratch", _Scratch())
    return scratch


def save(item: Any) -> bytes:
    scratch = _scratch()
    item.save(scratch.path)
    return os.pread(scratch.descriptor, os.fstat(scratch.descriptor).st_size, 0)


def load(item: Any, blob: Blob) -> Any:
    """Fill a SEAL object from bytes. Raises ValueError if they are not one, under our parameters."""
    scratch = _scratch()
    os.ftruncate(scratch.descriptor, os.pwrite(scratch.descriptor, blob, 0))
    try:
        item.load(context(), scratch.path)
    except (RuntimeError, IndexError) as error:
        raise ValueError(str(error)) from error
    return item


def load_block(blob: Blob) -> Any:
    block = load(sealapi.Ciphertext(), blob)
    if block.size() != 2 or block.scale != STEP or not block.is_ntt_form():
        raise ValueError("it is not a ciphertext of this scheme")
    return block


def encode(values: Integers) -> Any:
    """Up to a block of grid values, in the real and the imaginary parts of the slots by turns."""
    padded = np.zeros(BLOCK)
    padded[: values.size] = values
    plaintext = sealapi.Plaintext()
    encoder().encode(padded.view(np.complex128).tolist(), STEP, plaintext)
    return plaintext


def add_plain(model: Ciphertext, additions: Mapping[int, Integers]) -> Ciphertext:
    """Add grid values to some blocks. The other blocks are shared with `model`."""
    changes = {}
    for number, values in additions.items():
        block = load_block(model.blocks[number])
        _evaluator().add_plain_inplace(block, encode(values))
        changes[number] = save(block)
    return model.replaced(changes)


def is_secret_key(blob: bytes) -> bool:
    try:
        load(sealapi.SecretKey(), blob)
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
                _evaluator().add_inplace(total, self._blocks[number])
            except (ValueError, RuntimeError) as error:
                for added in range(number):  # Arithmetic modulo the prime is exact, so this undoes it.
                    _evaluator().sub_inplace(self._blocks[added], load_block(upload.blocks[added]))
                raise ValueError(str(error)) from error
            self._blocks[number] = total

    def result(self) -> Ciphertext:
        return Ciphertext.of(save(block) for block in self._blocks)
