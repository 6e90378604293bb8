"""The one module that knows how SEAL lays its objects out in bytes.

Its Python bindings save and load by path only, always compress, and give no other way to a residue.
"""

import os
import struct
import threading
import weakref
from functools import cache
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray
from tenseal import sealapi

from fedcip_common.ckks.ciphertext import Blob
from fedcip_common.ckks.compact import SEED_BYTES, Block
from fedcip_common.ckks.packing import DEGREE, PRIMES
from fedcip_common.files import in_memory

_HEADER = struct.Struct("<HBBBBHQ")
_MAGIC, _VERSION, _PLAIN = 0xA15E, (4, 3), 0
_ROWS = len(PRIMES) + 1
_LARGEST = 2**20
"""In bytes, uncompressed: twice our largest object."""
_CIPHERTEXT_HEAD = struct.calcsize("<4Q?3QdQ") + _HEADER.size + 8


class _Scratch:
    """Room to decompress, and two files in memory. Saving empties its file, and new pages take time."""

    def __init__(self) -> None:
        self.saved, self.loaded = in_memory(), in_memory()
        self.decompressor = zstandard.ZstdDecompressor(max_window_size=_LARGEST)
        self.fields = memoryview(bytearray(_LARGEST))
        for descriptor in (self.saved, self.loaded):
            weakref.finalize(self, os.close, descriptor)


@cache
def _scratch_of(process: int) -> threading.local:
    return threading.local()


def _scratch() -> _Scratch:
    local = vars(_scratch_of(os.getpid()))
    scratch: _Scratch = local.get("scratch") or local.setdefault("scratch", _Scratch())
    return scratch


def save(item: Any) -> bytes:
    descriptor = _scratch().saved
    item.save(f"/proc/self/fd/{descriptor}")
    return os.pread(descriptor, os.fstat(descriptor).st_size, 0)


def load(item: Any, context: Any, *pieces: Blob) -> Any:
    """Fill a SEAL object from bytes. Raises ValueError if they are not one, under these parameters."""
    descriptor = _scratch().loaded
    os.ftruncate(descriptor, os.pwritev(descriptor, pieces, 0))
    try:
        item.load(context, f"/proc/self/fd/{descriptor}")
    except (RuntimeError, IndexError) as error:
        raise ValueError(str(error)) from error
    return item


def framed(*pieces: Blob) -> tuple[Blob, ...]:
    """An object's uncompressed fields, after the header that SEAL expects."""
    size = _HEADER.size + sum(map(len, pieces))
    return _HEADER.pack(_MAGIC, _HEADER.size, *_VERSION, _PLAIN, 0, size), *pieces


def fields_of(blob: Blob) -> memoryview:
    """What `save` compressed, until this thread's next call. Raises ValueError if it is something else."""
    scratch = _scratch()
    try:
        reader = scratch.decompressor.stream_reader(memoryview(blob)[_HEADER.size :])
        return scratch.fields[: reader.readinto(scratch.fields)]
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from error


def block_of(saved: Blob) -> Block:
    """Of a saved ciphertext, until this thread's next call. Raises ValueError if it has another shape."""
    fields = fields_of(saved)
    count, rest = divmod(len(fields) - _CIPHERTEXT_HEAD, 8 * _ROWS * DEGREE)
    if (count, rest) not in ((2, 0), (1, _HEADER.size + 1 + SEED_BYTES)):
        raise ValueError("it is not a ciphertext of this scheme")
    polynomials = np.frombuffer(fields, np.uint64, count * _ROWS * DEGREE, _CIPHERTEXT_HEAD)
    return Block(polynomials.reshape(count, _ROWS, DEGREE), bytes(fields[-SEED_BYTES:]) if rest else b"")


def ciphertext(context: Any, block: Block, scale: float) -> Any:
    """SEAL allocates whatever a count asks for, so every count that it sees is written here."""
    fields = struct.pack("<4Q?3QdQ", *context.first_parms_id(), True, 2, DEGREE, _ROWS, scale, 1)
    array = framed(struct.pack("<Q", block.polynomials.size), block.polynomials.data.cast("B"))
    generator = framed(b"\x01", block.seed) if block.seed else ()
    return load(sealapi.Ciphertext(), context, *framed(fields, *array, *generator))


def plaintext(context: Any, rows: NDArray[np.int64], scale: float) -> Any:
    """With these residues, and zeros for the last prime."""
    count = _ROWS * DEGREE
    array = framed(struct.pack("<Q", count), rows.data.cast("B"), bytes(8 * DEGREE))
    fields = struct.pack("<4QQd", *context.first_parms_id(), count, scale)
    return load(sealapi.Plaintext(), context, *framed(fields, *array))


def residues(item: Any, primes: int) -> NDArray[np.int64]:
    """Of a ciphertext's two polynomials, until this thread's next call."""
    return np.frombuffer(fields_of(save(item))[-16 * primes * DEGREE :], np.int64).reshape(2, primes, DEGREE)
