"""What format a file is in, and which other files it names."""

import json
import os
import posixpath
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Literal

from fedcip_common.errors import InputError
from fedcip_tracer.suspect import limits

Kind = Literal[
    "safetensors",
    "zip",
    "tar",
    "compressed",
    "pickle",
    "npy",
    "onnx",
    "gguf",
    "pt2",
    "json",
    "foreign",
    "other",
]
Files = Mapping[str, Path]
"""By their names within a suspect. No such name is ever used as a path."""

FORMATS = "safetensors, PyTorch, NumPy, ONNX or GGUF"
COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "lzma", b"\x28\xb5\x2f\xfd": "zstd"}
SHARD = re.compile(r"-\d{1,9}-of-(\d{1,9})(?=\.\w+$)")
_STARTS: dict[Kind, tuple[bytes, ...]] = {
    "zip": (b"PK\3\4", b"PK\5\6"),
    "compressed": tuple(COMPRESSIONS),
    "pickle": (b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5"),
    "npy": (b"\x93NUMPY",),
    "gguf": (b"GGUF",),
    "onnx": (b"\x08",),  # Protobuf's tag for `ir_version`.
}
_FOREIGN = re.compile(rb"\x89HDF|....TFL3|7z\xbc\xaf|Rar!\x1a", re.DOTALL)
"""Keras, TensorFlow Lite and archives that cannot be read, under whatever name."""
_HEAD = 262


def sniff(path: Path, name: str = "") -> Kind:
    with path.open("rb") as file:
        return _kind_of(file.read(_HEAD), name)


def is_model_file(content: bytes | memoryview) -> bool:
    """Of bytes that were found within another file. ONNX starts too much like other data."""
    return _kind_of(bytes(content[:_HEAD])) not in ("onnx", "json", "other")


def _kind_of(head: bytes, name: str = "") -> Kind:
    if (
        head[8:9] == b"{"
        and b"\0" in head[:8]
        and not head.startswith((*_STARTS["zip"], *COMPRESSIONS, b"GGUF"))
    ):
        return "safetensors"
    if head[257:] == b"ustar" and not head.startswith(_STARTS["zip"]):
        return "tar"
    if _FOREIGN.match(head):
        return "foreign"
    if head.lstrip().startswith(b"{"):
        return "pt2" if re.search(r"data/(\w+)/\w+_\1_config\.json$", name) else "json"
    return next((kind for kind, starts in _STARTS.items() if head.startswith(starts)), "other")


def require_size(files: Collection[Path]) -> int:
    size = sum(file.stat().st_size for file in files)
    limits.require("its size in bytes", size, limits.MAX_FILE_BYTES)
    return size


def sibling(name: str, other: str) -> str:
    """The name of the file to which the one called `name` refers as `other`."""
    return posixpath.normpath(posixpath.join(posixpath.dirname(name), other))


def beside(path: Path, name: str) -> Path | None:
    """The file on disk to which `path` refers. It must lie in the same folder, once links are followed."""
    if not name.isprintable() or Path(name).name != name:
        return None
    target = path.parent / name
    is_there = os.path.isfile(target) and target.resolve().parent == path.resolve().parent  # noqa: PTH113
    return target if is_there else None


def lacking(name: str) -> InputError:
    return InputError(f"it needs the file {name!r:.100} from the same folder. Give them together")


def shards_of(index: Path) -> list[str]:
    """Those that a JSON file names, if it is a shard index."""
    if index.stat().st_size > limits.MAX_HEADER_BYTES:
        return []
    try:
        return sorted(set(map(str.strip, json.loads(index.read_bytes())["weight_map"].values())))
    except ValueError, KeyError, TypeError, AttributeError, RecursionError:
        return []
