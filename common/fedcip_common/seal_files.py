"""SEAL's objects to and from bytes. Its Python bindings save and load by path only, and always compress."""

import os
import struct
import threading
import weakref
from functools import cache
from typing import Any

import zstandard

from fedcip_common.ciphertext import Blob

_HEADER = struct.Struct("<HBBBBHQ")
_MAGIC, _VERSION, _PLAIN = 0xA15E, (4, 3), 0
_LARGEST = 2**20
"""In bytes, uncompressed: twice our largest object."""


def _decompressor() -> zstandard.ZstdDecompressor:
    """A frame says how much memory it wants for its window."""
    return zstandard.ZstdDecompressor(max_window_size=_LARGEST)


class _Scratch:
    """A file that lives in memory, and room to decompress."""

    def __init__(self) -> None:
        self.descriptor = os.memfd_create("fedcip")
        self.path = f"/proc/self/fd/{self.descriptor}"
        self.decompressor, self.fields = _decompressor(), memoryview(bytearray(_LARGEST))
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


def load(item: Any, context: Any, *pieces: Blob) -> Any:
    """Fill a SEAL object from bytes. Raises ValueError if they are not one, under these parameters."""
    scratch = _scratch()
    os.ftruncate(scratch.descriptor, os.pwritev(scratch.descriptor, pieces, 0))
    try:
        item.load(context, scratch.path)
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
