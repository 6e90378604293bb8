"""Writing files so that a crash leaves the old content or the new, mapping them, and locking folders."""

import ctypes
import fcntl
import mmap
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fedcip_common.errors import InputError

_CLOSE_ON_EXEC = 1


def write_durably(path: Path, content: bytes | Iterable[bytes | memoryview], overwrite: bool = True) -> None:
    """Write aside, flush and rename. The file is readable by its owner only."""
    if not overwrite:
        refuse_existing(path)
        path.parent.mkdir(parents=True, exist_ok=True)
    aside = path.with_name(f".{path.name}.writing")
    try:
        with os.fdopen(os.open(aside, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
        move_durably(aside, path, overwrite)
    finally:
        aside.unlink(missing_ok=True)


def move_durably(aside: Path, path: Path, overwrite: bool = True) -> None:
    """Flush a file or a folder that was made aside, and give it its name."""
    for each in (*aside.rglob("*"), aside):
        flush(each)
    (os.replace if overwrite else os.link)(aside, path)  # A link fails if another process got there first.
    flush(path.absolute().parent)


def mapped(path: Path) -> memoryview:
    """A file that nobody will change. It takes no memory of the process's own, and outlasts its deletion."""
    with path.open("rb") as file:
        is_empty = not file.peek(1)
        return memoryview(b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def in_memory() -> int:
    """The descriptor of a new file that has no name and never touches a disk."""
    # Some builds of Python, such as conda-forge's, lack os.memfd_create.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"fedcip", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "Cannot make a file in memory")
    return descriptor


def refuse_existing(*paths: Path) -> None:
    for path in paths:
        if path.exists():
            raise InputError(f"{path} already exists, and will not be overwritten. Choose another place.")


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def locked(path: Path, busy: str, patience: float = 5.0) -> Iterator[int]:
    """Lock a folder or a file, and yield its descriptor. `patience` lets a killed holder finish dying."""
    descriptor = os.open(path, os.O_RDONLY)
    deadline = time.monotonic() + patience
    try:
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise InputError(busy) from None
                time.sleep(0.05)
        yield descriptor
    finally:
        os.close(descriptor)


def visible(folder: Path) -> list[Path]:
    """What a folder holds, in order, without what operating systems and notebooks leave there."""
    litter = ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")
    return sorted(entry for entry in folder.iterdir() if entry.name[0] != "." and entry.name not in litter)
