"""The process that parses a suspect: `reader KIND PATH DESCRIPTOR`.

It caps its own memory and time, writes the tensors end to end to the descriptor, and prints an index as JSON.
"""

import json
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import psutil

from fedcip_common.errors import InputError
from fedcip_tracer.suspect import archive, limits
from fedcip_tracer.suspect.files import require_size
from fedcip_tracer.suspect.stored import Array


def cap(size: int) -> None:
    """Allow what `size` bytes of data need, on top of what has been used so far."""
    _limit(resource.RLIMIT_DATA, psutil.Process().memory_info().data + limits.reader_bytes(size))
    _limit(resource.RLIMIT_CORE, 0)
    cap_time(limits.reader_seconds(size))


def cap_time(seconds: int) -> None:
    _limit(resource.RLIMIT_CPU, round(time.process_time()) + seconds)


def _limit(kind: int, amount: int) -> None:
    hard = resource.getrlimit(kind)[1]
    resource.setrlimit(kind, (amount if hard == resource.RLIM_INFINITY else min(amount, hard), hard))


def _parse[T](parse: Callable[[], T], label: str) -> T:
    try:
        return parse()
    except InputError:
        raise
    except MemoryError as error:
        raise InputError("it takes more memory to read than any model of its size") from error
    except Exception as error:  # Parsers raise all kinds of errors on damaged files.
        cause = str(error).partition("\n")[0]
        raise InputError(f"it is a damaged {label}, or none at all ({cause:.200})") from error


def _open(kind: str, path: Path) -> tuple[Iterator[tuple[str, Array]], str, list[Path]]:
    """Libraries are loaded outside `_parse`, so that a broken installation is not blamed on the suspect."""
    size = path.stat().st_size
    if kind == "zip":
        cap(0)
        kind, size = _parse(lambda: archive.inspect(path), "archive")
    if kind == "npz":
        cap(size)
        return archive.read_npz(path), "npz file", []
    cap(limits.MAX_FILE_BYTES)  # Room for the libraries to load.
    if kind == "pytorch":
        from fedcip_tracer.suspect import pytorch_file

        cap(size)
        return pytorch_file.read(path), "PyTorch file", []

    from fedcip_tracer.suspect import onnx_file

    cap(size)
    model = _parse(lambda: onnx_file.Model(path), "ONNX file")
    cap(require_size([path, *model.external]))
    return model.read(), "ONNX file", model.external


def convert(kind: str, path: Path, output: BinaryIO) -> dict[str, Any]:
    tensors, label, external = _open(kind, path)
    allowed = limits.unpacked_bytes(require_size([path, *external]))
    index: list[tuple[str, tuple[int, ...], str, int]] = []
    while item := _parse(lambda: next(tensors, None), label):
        name, values = item
        if values.size and values.ndim <= limits.MAX_AXES:
            limits.require("the number of its tensors", len(index) + 1, limits.MAX_TENSORS)
            limits.require("the size of its tensors in bytes", output.tell() + values.nbytes, allowed)
            index.append((name[-limits.MAX_NAME :], values.shape, values.dtype.str, output.tell()))
            output.write(np.ascontiguousarray(values).data)
    return {"tensors": index, "external": [str(file) for file in external]}


def main(kind: str, path: str, descriptor: str) -> None:
    with os.fdopen(int(descriptor), "wb") as output:
        try:
            report = convert(kind, Path(path), output)
        except InputError as error:
            report = {"refusal": str(error)}
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
