"""An encrypted model or update at rest: serialised ciphertexts, one for each block of positions."""

import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self

from fedcip_common import keys

Blob = bytes | memoryview
PART_BYTES = 5_000_000
_LENGTH = struct.Struct("<I")


@dataclass(frozen=True)
class Ciphertext:
    blocks: list[Blob] = field(repr=False)
    block_digests: list[bytes] = field(repr=False)

    @classmethod
    def of(cls, blocks: Iterable[Blob]) -> Self:
        listed = list(blocks)
        return cls(listed, [keys.digest(block) for block in listed])

    @classmethod
    def from_parts(cls, parts: Iterable[Blob]) -> Self:
        """Raises ValueError if a part is cut short."""
        return cls.of(block for part in parts for block in _split(memoryview(part)))

    @property
    def digest(self) -> bytes:
        return keys.digest(b"".join(self.block_digests))

    @property
    def size(self) -> int:
        """In bytes, as sent or stored."""
        return sum(_LENGTH.size + len(block) for block in self.blocks)

    def replaced(self, changes: Mapping[int, Blob]) -> Self:
        blocks, digests = self.blocks.copy(), self.block_digests.copy()
        for number, block in changes.items():
            blocks[number], digests[number] = block, keys.digest(block)
        return type(self)(blocks, digests)

    def parts(self) -> Iterator[bytes]:
        """Blocks, each after its length, in parts of the size that Flower moves best."""
        step = PART_BYTES // len(self.blocks[0])
        for start in range(0, len(self.blocks), step):
            blocks = self.blocks[start : start + step]
            yield b"".join(piece for block in blocks for piece in (_LENGTH.pack(len(block)), block))


def _split(part: memoryview) -> Iterator[memoryview]:
    while part:
        length = int.from_bytes(part[: _LENGTH.size], "little")
        block, part = part[_LENGTH.size : _LENGTH.size + length], part[_LENGTH.size + length :]
        if not 0 < length == len(block):
            raise ValueError("it is cut short")
        yield block
