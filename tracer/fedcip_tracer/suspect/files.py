"""Which files make up a suspect, and what format each is in."""

import json
import os
import re
import zipfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Literal

from fedcip_common.errors import InputError
from fedcip_tracer.suspect import limits

Kind = Literal["safetensors", "index", "zip", "pytorch", "onnx", "other"]

FORMATS = "safetensors, PyTorch, npz or ONNX"
_MODELS = ("safetensors", "zip", "pytorch", "onnx")
_LEGACY_PYTORCH = bytes.fromhex("8a0a6cfc9c46f9206aa85019")
"""The pickled magic number with which `torch.save` began its files before it wrote archives."""


def sniff(path: Path) -> Kind:
    with path.open("rb") as file:
        head = file.read(32)
    if head[8:9] == b"{" and b"\0" in head[:8] and not head.startswith(b"PK\3\4"):
        return "safetensors"
    if head.startswith((b"PK\3\4", b"PK\5\6")):
        return "zip"
    if _LEGACY_PYTORCH in head:
        return "pytorch"
    if head.lstrip().startswith(b"{"):
        return "index"
    return "onnx" if head.startswith(b"\x08") else "other"  # Protobuf's tag for `ir_version`.


def find_parts(path: Path) -> list[Path]:
    """The files that hold the tensors."""
    if path.is_dir():
        parts = _in_folder(path)
    elif path.exists() and not path.is_file():
        raise InputError("it is not a regular file")
    else:
        require_size([path])
        parts = _in_index(path) if sniff(path) == "index" else [path]
    require_size(parts)
    for part in parts:
        if sniff(part) in ("index", "other"):
            cause = f"is not a {FORMATS} file" if part.stat().st_size else "is empty"
            raise InputError(f"{'it' if part == path else f'its shard {part.name}'} {cause}")
    return parts


def left_out(path: Path, name: str, parts: list[Path]) -> Iterator[str]:
    """What was missed in reading these parts, once they have been read within the limits."""
    names = " ".join([Path(name).name, *(part.name for part in parts)])
    if (match := re.search(r"-\d+-of-(\d{1,9})\.", names)) and len(parts) < int(match[1]):
        yield f"It is {len(parts)} of {int(match[1])} shards. Give them all."
    entries = sorted(path.iterdir()) if path.is_dir() else []
    unread = [
        each.name for each in entries if each.is_file() and each not in parts and sniff(each) in _MODELS
    ]
    for part in parts:
        if sniff(part) == "zip":
            with zipfile.ZipFile(part) as archive:
                members = archive.namelist()
            if not any(member.endswith("/data.pkl") for member in members):
                unread += [member for member in members if not member.endswith((".npy", "/"))]
    if unread:
        yield f"Not all of it was read: give {unread[0]!a:.100} as a suspect of its own, if it is a model."


def require_size(files: list[Path]) -> int:
    limits.require("the number of its files", len(files), limits.MAX_FILES)
    size = sum(file.stat().st_size for file in files)
    limits.require("its size in bytes", size, limits.MAX_FILE_BYTES)
    return size


def beside(path: Path, name: object) -> Path:
    """The file that `path` refers to as `name`. It must lie in the same folder, once links are followed."""
    if isinstance(name, str) and name.isprintable() and Path(name).name == name:
        target = path.parent / name
        if os.path.isfile(target) and target.resolve().parent == path.resolve().parent:  # noqa: PTH113
            return target
    raise InputError(
        f"it refers to {name!r:.100}, which is not a file in the same folder. Put all its files in one folder"
    )


def _in_index(path: Path) -> list[Path]:
    limits.require("as a JSON shard index, its size in bytes", path.stat().st_size, limits.MAX_HEADER_BYTES)
    try:
        names = set(json.loads(path.read_bytes())["weight_map"].values())
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"it is neither a {FORMATS} file, nor a shard index with a weight_map") from error
    limits.require("the number of its files", len(names), limits.MAX_FILES)
    return sorted(beside(path, name) for name in names)


def _in_folder(folder: Path) -> list[Path]:
    entries = sorted(islice(folder.iterdir(), limits.MAX_FILES + 1))
    limits.require("the number of its files", len(entries), limits.MAX_FILES)
    kinds = {entry: sniff(entry) for entry in entries if entry.is_file()}
    indexes = [entry for entry in kinds if entry.name.endswith(".index.json")]
    if indexes:
        return _in_index(indexes[0])
    if shards := [entry for entry, kind in kinds.items() if kind == "safetensors"]:
        return shards
    raise InputError("the folder holds no safetensors file and no shard index. Name the model's own file")
