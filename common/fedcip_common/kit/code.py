"""The owner's code in a kit. The terms pin each file, so every member can read what all of them will run."""

import shutil
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from fedcip_common.crypto import keys
from fedcip_common.errors import InputError
from fedcip_common.files import write_durably

CODE_FOLDER = "code"


def write_code(kit: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (path := kit / CODE_FOLDER / name).parent.mkdir(parents=True, exist_ok=True)
        write_durably(path, content)


def read_code(kit: Path, pins: Mapping[str, bytes]) -> dict[str, bytes]:
    """Raises InputError unless the kit has just the files that are pinned."""
    folder = kit / CODE_FOLDER
    files = {
        str(path.relative_to(folder)): path.read_bytes()
        for path in (folder.rglob("*") if pins else ())
        if path.is_file() and is_source(path.relative_to(folder))
    }
    for name in sorted({*files, *pins}):
        if name not in files or keys.digest(files[name]) != pins.get(name):
            state = "is missing" if name not in files else "was edited" if name in pins else "was added"
            raise InputError(
                f"{folder / name} {state}, and the federation's terms pin that folder. Restore it from a "
                "copy of the kit. To run other code, name its folder with --import-path."
            )
    return files


def is_source(path: Path) -> bool:
    return not any(part.startswith(".") or part == "__pycache__" for part in path.parts)


def code_path(kit: Path, pins: Mapping[str, bytes]) -> list[str]:
    """What to add to the import path."""
    return [_verified(kit, tuple(pins.items()))] if pins else []


@cache
def _verified(kit: Path, pins: tuple[tuple[str, bytes], ...]) -> str:
    read_code(kit, dict(pins))
    for compiled in list((kit / CODE_FOLDER).rglob("__pycache__")):  # It could differ from what was read.
        shutil.rmtree(compiled, ignore_errors=True)
    return str(kit / CODE_FOLDER)
