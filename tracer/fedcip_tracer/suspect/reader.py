"""The process that parses a suspect. It takes a request and prints a report, both in JSON.

It caps its own memory and time, and writes the tensors end to end to one file, beside which it unpacks.
"""

import errno
import io
import json
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from itertools import count
from pathlib import Path
from typing import IO, Any

import numpy as np

from fedcip_common.errors import InputError
from fedcip_tracer.suspect import archive, limits, pickle_file, pt2_file, safetensors_file
from fedcip_tracer.suspect.caps import Caps
from fedcip_tracer.suspect.contents import Contents, add, read_all
from fedcip_tracer.suspect.files import Files, Kind, is_model_file, lacking, sibling
from fedcip_tracer.suspect.stored import Array

Place = tuple[tuple[int, ...], str, int]
"""A tensor's shape, its type, and where it starts in the output."""

_LABELS = {"pickle": "PyTorch file or pickle", "onnx": "ONNX file", "gguf": "GGUF file", "npy": "NumPy file"}


@contextmanager
def _parsing(label: str) -> Iterator[None]:
    try:
        yield
    except InputError, ImportError:  # A broken installation is not blamed on the suspect.
        raise
    except MemoryError as error:
        raise InputError("it takes more memory to read than any model of its size") from error
    except Exception as error:  # Parsers raise all kinds of errors on damaged files.
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        cause = ascii(str(error).partition("\n")[0][:200])[1:-1]
        raise InputError(f"it is a damaged {label}, or none at all ({cause})") from error


class Reader:
    def __init__(self, output: IO[bytes], cap: Callable[[int], None]) -> None:
        self._output, self._cap = output, cap
        self._scratch, self._numbers = Path(output.name).parent, count()
        self._sizes = Counter[int]()
        """Of the files given, then of those unpacked at each depth."""

    def read(self, kind: Kind, name: str, files: Files, depth: int = 0) -> Contents[Place]:
        result = Contents[Place]()

        def locate(other: str) -> Path:
            if (found := sibling(name, other)) not in files:
                raise lacking(other)
            if found not in result.used and not depth:
                self._count(0, files[found].stat().st_size)
            result.used.add(found)
            return files[found]

        path = locate(name.rpartition("/")[2])
        with _parsing(_LABELS.get(kind, "archive")):
            if kind in archive.KINDS:
                inner = self._read_members(archive.members(kind, name, path), depth + 1)
                return Contents(inner.tensors, result.used, inner.unread)
            for key, values in _tensors(kind, name, path, locate):
                if values.size and values.ndim <= limits.MAX_AXES:
                    add(result.tensors, key, self._write(values))
                if values.dtype == np.uint8 and values.ndim == 1 and is_model_file(values.data):
                    self._read_held(key, values, result, depth + 1)
        return result

    def _read_held(self, key: str, content: Array, result: Contents[Place], depth: int) -> None:
        """A model file that was saved as bytes, within another."""
        try:
            inner = self._read_members([(key or "bytes", io.BytesIO(content.tobytes()))], depth)
        except InputError as error:
            inner = Contents(unread=[f"The bytes that it holds as {key!a:.100} were not read: {error}."])
        for name, place in inner.tensors.items():
            add(result.tensors, name, place)
        result.unread += inner.unread

    @property
    def _allowed(self) -> int:
        return limits.unpacked_bytes(self._sizes[0])

    def _count(self, depth: int, size: int) -> None:
        self._sizes[depth] += size
        limits.require("its unpacked size in bytes", self._sizes[depth], self._allowed)
        self._cap(self._sizes.total())

    def _read_members(self, members: Iterable[tuple[str, IO[bytes]]], depth: int) -> Contents[Place]:
        limits.require("the depth of its archives", depth, limits.MAX_NESTING)
        files: dict[str, Path] = {}
        for member, source in members:
            limits.require(
                "the number of its members", (number := next(self._numbers)) + 1, limits.MAX_TENSORS
            )
            add(files, sibling("", member), target := self._scratch / str(number))
            with target.open("wb") as file:
                while chunk := source.read(4 * limits.MIB):
                    self._count(depth, len(chunk))
                    file.write(chunk)
        return read_all(files, partial(self.read, depth=depth))

    def _write(self, values: Array) -> Place:
        # With a stride of zero, a few bytes can pose as a tensor of any size.
        start = self._output.tell()
        limits.require("the size of its tensors in bytes", start + values.nbytes, self._allowed)
        values = values if values.dtype.isbuiltin == 1 else values.astype(np.float32)
        self._output.write(np.ascontiguousarray(values).data)
        return values.shape, values.dtype.str, start


def _tensors(kind: Kind, name: str, path: Path, locate: Callable[[str], Path]) -> Iterator[tuple[str, Array]]:
    match kind:
        case "safetensors":
            return ((key, each.raw()) for key, each in safetensors_file.read(path).items())
        case "pickle":
            return pickle_file.read(path, lambda key: locate(f"{Path(name).stem}/{key}"))
        case "npy":
            return pickle_file.read_npy(path, name.removesuffix(".npy"))
        case "pt2":
            return pt2_file.read(path, locate)
        case "gguf":
            from fedcip_tracer.suspect import gguf_file

            return gguf_file.read(path)
    from fedcip_tracer.suspect import onnx_file

    return onnx_file.Model(path).read(locate)


def answer(request: dict[str, Any], cap: Callable[[int], None]) -> dict[str, Any]:
    if "onnx" in request:
        from fedcip_tracer.suspect import onnx_file

        cap((path := Path(request["onnx"])).stat().st_size)
        with _parsing(_LABELS["onnx"]):
            return {"external": onnx_file.Model(path).external}
    files = {name: Path(path) for name, path in request["files"].items()}
    with Path(request["output"]).open("wb") as output:
        contents = Reader(output, cap).read(request["kind"], request["name"], files)
    return asdict(contents) | {"used": sorted(contents.used)}


if __name__ == "__main__":
    try:
        print(json.dumps(answer(json.load(sys.stdin), Caps().allow)))
    except InputError as error:
        print(json.dumps({"refusal": str(error)}))
