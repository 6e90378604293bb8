"""An encrypted model or update at rest: serialised ciphertexts, one for each block of positions."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Self

from blake3 import blake3

Blob = bytes | memoryview
PART_BLOCKS = 11
"""Under 5 MB of a model, which Flower moves in one piece."""
_LENGTH_BYTES = 4


@dataclass(frozen=True)
class Ciphertext:
    parts: list[bytes] = field(repr=False)
    """Blocks, each after its length, as they are sent and stored."""
    block_digests: list[bytes] = field(repr=False)

    @classmethod
    def of(cls, blocks: Iterable[Blob]) -> Self:
        remaining = iter(blocks)
        return cls.from_parts(iter(lambda: join(islice(remaining, PART_BLOCKS)), b""))

    @classmethod
    def from_parts(cls, parts: Iterable[bytes]) -> Self:
        """Raises ValueError if a part is cut short, or has too many blocks."""
        listed, digests = [], list[bytes]()
        for part in parts:
            listed.append(part)
            blocks = list(islice(split(part), PART_BLOCKS + 1))
            if len(blocks) > PART_BLOCKS:
                raise ValueError(f"a part has over {PART_BLOCKS} blocks")
            digests.extend(map(_digest, blocks))
        return cls(listed, digests)

    @cached_property
    def blocks(self) -> list[memoryview]:
        return [block for part in self.parts for block in split(part)]

    @property
    def digest(self) -> bytes:
        """For messages. Both ends hash every byte, and BLAKE3 takes a third of the time of SHA-256."""
        return _digest(b"".join(self.block_digests))

    @property
    def size(self) -> int:
        """In bytes, as sent or stored."""
        return sum(map(len, self.parts))


def _digest(data: Blob) -> bytes:
    return blake3(data).digest()


def join(blocks: Iterable[Blob]) -> bytes:
    return b"".join(
        piece for block in blocks for piece in (len(block).to_bytes(_LENGTH_BYTES, "little"), block)
    )


def split(content: Blob) -> Iterator[memoryview]:
    """The blocks in a part. Raises ValueError if it is cut short."""
    rest = memoryview(content)
    while rest:
        length = int.from_bytes(rest[:_LENGTH_BYTES], "little")
        block, rest = rest[_LENGTH_BYTES : _LENGTH_BYTES + length], rest[_LENGTH_BYTES + length :]
        if not 0 < length == len(block):
            raise ValueError("it is cut short")
        yield block
