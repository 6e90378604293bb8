"""The members of a zip file, a tar file or a compressed file. PyTorch's files and npz files are zip files."""

import tarfile
import zipfile
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import IO

from fedcip_common.errors import InputError
from fedcip_tracer.suspect.files import COMPRESSIONS, Kind

KINDS = ("zip", "tar", "compressed")


def members(kind: Kind, name: str, path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    """Regular files alone. Each is open until the next is asked for."""
    if kind == "zip":
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                if entry.flag_bits & 1:
                    raise InputError("it is locked with a password. Unpack it first")
                if not entry.is_dir():
                    with archive.open(entry) as file:
                        yield entry.filename, file
    elif kind == "tar":
        with tarfile.open(path, "r:") as tar:
            for member in tar:
                if member.isfile() and (content := tar.extractfile(member)):
                    yield member.name, content
    else:
        with path.open("rb") as file:
            head = file.read(8)
        (method,) = (method for start, method in COMPRESSIONS.items() if head.startswith(start))
        with import_module(f"compression.{method}").open(path) as file:
            yield Path(name).stem, file
