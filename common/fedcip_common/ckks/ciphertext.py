"""An encrypted model or update at rest: serialised ciphertexts, one for each block of positions."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from blake3 import blake3

Blob = bytes | memoryview
_LENGTH_BYTES = 4
_SMALLEST_BLOCK = 2**17


@dataclass(frozen=True)
class Ciphertext:
    content: Blob = field(repr=False)
    """Blocks, each after its length, as they are sent and stored."""

    @classmethod
    def of(cls, blocks: Iterable[Blob]) -> Self:
        return cls(b"".join(framed(blocks)))

    @cached_property
    def blocks(self) -> list[memoryview]:
        """Raises ValueError if it is cut short."""
        return list(split(self.content, _SMALLEST_BLOCK))

    @cached_property
    def digest(self) -> bytes:
        """For messages. Both ends hash every byte, and BLAKE3 takes a third of the time of SHA-256."""
        return blake3(self.content).digest()

    @property
    def size(self) -> int:
        """In bytes."""
        return len(self.content)


def framed(blocks: Iterable[Blob]) -> Iterator[Blob]:
    for block in blocks:
        yield from (len(block).to_bytes(_LENGTH_BYTES, "little"), block)


def split(content: Blob, smallest: int = 1) -> Iterator[memoryview]:
    """The reverse of `framed`. Raises ValueError if it is cut short."""
    rest = memoryview(content)
    while rest:
        length = int.from_bytes(rest[:_LENGTH_BYTES], "little")
        block, rest = rest[_LENGTH_BYTES : _LENGTH_BYTES + length], rest[_LENGTH_BYTES + length :]
        if not smallest <= length == len(block):
            raise ValueError("it is cut short")
        yield block
