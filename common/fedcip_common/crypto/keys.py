"""Everything that is derived from a key: HKDF-SHA-256 for keys, AES-256-CTR for streams, Ed25519 to sign.

A leak may surface years after the run, so these outputs are part of the stored formats and never change.
"""

import hashlib
import json
from dataclasses import dataclass, field

import numpy as np
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand
from nacl.exceptions import CryptoError
from nacl.public import SealedBox
from nacl.signing import SigningKey, VerifyKey
from numpy.typing import NDArray

from fedcip_common.model.layout import Integers
from fedcip_common.randomness import source

KEY_BYTES = 32


def new_key() -> bytes:
    return source("keys").randbytes(KEY_BYTES)


def digest(data: bytes | memoryview) -> bytes:
    return hashlib.sha256(data).digest()


def derive(key: bytes, *labels: str | int) -> bytes:
    """An independent key for each list of labels."""
    return HKDFExpand(SHA256(), KEY_BYTES, json.dumps(["fedcip/1", *labels]).encode()).derive(key)


class Stream:
    """A key's endless bytes, for reading in many places. Not to be shared between threads."""

    def __init__(self, key: bytes) -> None:
        self._encryptor = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()

    def read(self, length: int, start: int = 0) -> NDArray[np.uint8]:
        counter, skipped = divmod(start, 16)
        self._encryptor.reset_nonce(counter.to_bytes(16))
        return np.frombuffer(self._encryptor.update(bytes(skipped + length)), np.uint8)[skipped:]


def stream(key: bytes, length: int, start: int = 0) -> NDArray[np.uint8]:
    return Stream(key).read(length, start)


def draw_distinct(key: bytes, population: int, count: int) -> Integers:
    """The first `count` different numbers below `population` in the key's stream."""
    if count > population:
        raise ValueError(f"cannot draw {count} of {population}")
    draws = 2 * count + 16
    while True:
        numbers = (stream(key, 8 * draws).view("<u8") % np.uint64(population)).astype(np.int64)
        firsts = np.unique(numbers, return_index=True)[1]
        if firsts.size >= count:
            return np.asarray(numbers[np.sort(firsts)[:count]])
        draws *= 2


def public_key(signing_key: bytes) -> bytes:
    return Ed25519PrivateKey.from_private_bytes(signing_key).public_key().public_bytes_raw()


def sign(signing_key: bytes, purpose: str, data: bytes) -> bytes:
    return Ed25519PrivateKey.from_private_bytes(signing_key).sign(_framed(purpose, data))


def is_signed(key: bytes, purpose: str, data: bytes, signature: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(key).verify(signature, _framed(purpose, data))
    except InvalidSignature:
        return False
    return True


def wrap(public: bytes, data: bytes) -> bytes:
    """Only the holder of the signing key can open the result: libsodium's sealed box, to that key."""
    return SealedBox(VerifyKey(public).to_curve25519_public_key()).encrypt(data)


def unwrap(signing_key: bytes, wrapped: bytes) -> bytes:
    """Raises ValueError unless it was wrapped for this key, and is whole."""
    try:
        return SealedBox(SigningKey(signing_key).to_curve25519_private_key()).decrypt(wrapped)
    except CryptoError:
        raise ValueError("it is damaged, or encrypted to another owner") from None


def _framed(purpose: str, data: bytes) -> bytes:
    return f"fedcip/1/{purpose}\n".encode() + data


@dataclass(frozen=True)
class AuditSecret:
    """The part of the master secret from which marks and fingerprints come. It signs and decrypts nothing."""

    key: bytes = field(repr=False)

    @property
    def region_key(self) -> bytes:
        return derive(self.key, "regions")

    @property
    def fingerprint_key(self) -> bytes:
        return derive(self.key, "fingerprints")

    def mark_key(self, client: str) -> bytes:
        return derive(self.key, "marks", client)

    def commitment(self, terms_digest: bytes) -> bytes:
        """Published before training, so that no other secret or settings can be fitted to a suspect."""
        return digest(b"fedcip/1/commitment\n" + self.key + terms_digest)
