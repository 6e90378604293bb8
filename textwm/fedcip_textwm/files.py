"""Writing files so that a crash leaves no half of one, and nothing is ever replaced."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedcip_textwm.errors import TextInputError


def refuse_existing(*paths: Path) -> None:
    for path in paths:
        if path.exists():
            raise TextInputError(f"{path} already exists, and is never overwritten. Choose another place.")


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write. It becomes `path`, at mode 0600, once it is whole and on disk."""
    refuse_existing(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".writing-") as folder:
        scratch = Path(folder, path.name)
        yield scratch
        scratch.chmod(0o600)
        _flush(scratch)
        path.hardlink_to(scratch)  # Unlike a rename, this fails if another process got there first.
    _flush(path.parent)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
