"""The half of CKKS that needs the key. Clients and the owner have it; the server never imports it."""

from typing import Self

import numpy as np
from tenseal import sealapi

from fedcip_common import keys
from fedcip_common.ciphertext import Ciphertext
from fedcip_common.ckks_public import context, encode, encoder, load, load_block, save
from fedcip_common.layout import BLOCK, Integers

OFF_GRID = 0.25
"""In grid steps. Noise stays far below this, and half of all garbage values lie above it."""


class OffGridError(Exception):
    """A ciphertext does not hold grid values under this key."""


class CkksKey:
    def __init__(self, serialised: bytes) -> None:
        self.serialised = serialised
        self.id = keys.digest(b"fedcip/1/key-id\n" + serialised)[:16]
        secret = load(sealapi.SecretKey(), serialised)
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
        """The first `size` values, rounded to the grid. The noise, which would betray the key, stays here."""
        grid = np.empty((len(ciphertext.blocks), BLOCK), np.int64)
        plaintext = sealapi.Plaintext()
        for row, blob in zip(grid, ciphertext.blocks, strict=True):
            self._decryptor.decrypt(load_block(blob), plaintext)
            values = np.fromiter(encoder().decode_complex(plaintext), np.complex128, BLOCK // 2).view(float)
            row[:] = rounded = np.rint(values)
            if np.abs(values - rounded).max() > OFF_GRID:
                raise OffGridError("The model decrypts off the grid.")
        return grid.reshape(-1)[:size]
