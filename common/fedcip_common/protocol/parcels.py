"""A *parcel* is the file in which ciphertext travels: a request's delivery, or its reply's upload.

Flower's messages carry only its digest. So no process holds a ciphertext in memory, and a transfer can go on
from any byte. A request's nonce, which only the server and the recipient know, names both its parcels.
"""

import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from blake3 import blake3

from fedcip_common.ckks.ciphertext import Blob, Ciphertext, framed
from fedcip_common.files import mapped


class Label(NamedTuple):
    digest: bytes
    size: int


@dataclass(frozen=True)
class Parcels:
    folder: Path

    @classmethod
    def of(cls, kit: Path) -> Self:
        return cls(kit / "parcels")

    def delivery(self, nonce: bytes) -> Path:
        return self.folder / f"{nonce.hex()}.delivery"

    def upload(self, nonce: bytes) -> Path:
        return self.folder / f"{nonce.hex()}.upload"

    def discard(self, nonce: bytes) -> None:
        for path in (self.delivery(nonce), self.upload(nonce)):
            path.unlink(missing_ok=True)

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def write_parcel(path: Path, blocks: Iterable[Blob]) -> Label:
    path.parent.mkdir(0o700, exist_ok=True)
    digest = blake3()
    with path.open("wb") as file:
        for piece in framed(blocks):
            digest.update(piece)
            file.write(piece)
        return Label(digest.digest(), file.tell())


def read_parcel(path: Path, digest: bytes) -> Ciphertext:
    """Raises ValueError unless it has this digest. SEAL itself would load most corrupt ciphertexts."""
    try:
        ciphertext = Ciphertext(mapped(path))
    except FileNotFoundError:
        raise ValueError("it has not arrived") from None
    if ciphertext.digest != digest:
        raise ValueError("it does not have the digest that its header gives")
    return ciphertext
