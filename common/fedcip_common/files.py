"""Writing files so that a crash leaves the old content or the new, and locking folders."""

import fcntl
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fedcip_common.errors import InputError


def write_durably(path: Path, content: bytes | Iterable[bytes]) -> None:
    """Write aside, flush and rename. The file is readable by its owner only."""
    aside = path.with_name(f".{path.name}.writing")
    try:
        with os.fdopen(os.open(aside, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
            file.flush()
            os.fsync(file.fileno())
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)
    flush_folder(path.parent)


def flush_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def locked(folder: Path, busy: str, patience: float = 5.0) -> Iterator[int]:
    """Hold the folder's lock, and yield its descriptor. `patience` lets a killed holder finish dying."""
    descriptor = os.open(folder, os.O_RDONLY)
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
