"""Has a file read by a process of its own, and maps the tensors that it writes out."""

import json
import os
import signal
import subprocess
import sys
import threading
from functools import partial
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from fedcip_common.errors import InputError
from fedcip_tracer.suspect.contents import Contents
from fedcip_tracer.suspect.files import Files, Kind
from fedcip_tracer.suspect.stored import Stored, mapped

_READERS = threading.BoundedSemaphore(min(4, os.cpu_count() or 1))
"""Each may take gigabytes, so a burst of audits must not start one each."""


def read(kind: Kind, name: str, files: Files) -> Contents[Stored]:
    """`files` are all those to which the one called `name` may refer."""
    with TemporaryDirectory(prefix="fedcip-") as scratch:
        paths = {each: str(path.absolute()) for each, path in files.items()}
        report = _ask({"kind": kind, "name": name, "files": paths, "output": f"{scratch}/tensors"})
        data = mapped(Path(scratch, "tensors"))
    tensors = {}
    for key, (shape, dtype, start) in report["tensors"].items():
        values = np.frombuffer(data, dtype, prod(shape), start)
        tensors[key] = Stored(tuple(shape), partial(values.reshape, shape))
    return Contents(tensors, set(report["used"]), report["unread"])


def external_data(path: Path) -> list[str]:
    """The names of the files in which an ONNX file has its weights."""
    return list(_ask({"onnx": str(path.absolute())})["external"])


def _ask(request: dict[str, Any]) -> dict[str, Any]:
    with _READERS:
        reader = subprocess.run(
            # -P keeps the working directory, where the suspect's other files may lie, off the import path.
            [sys.executable, "-P", "-m", "fedcip_tracer.suspect.reader"],
            input=json.dumps(request).encode(),
            capture_output=True,
            env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            check=False,
        )
    if reader.returncode == -signal.SIGXCPU:
        raise InputError("it takes longer to read than any model of its size")
    if -reader.returncode in (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE):
        raise InputError("it is damaged in a way that crashed its reader")
    if reader.returncode:
        raise RuntimeError(f"A suspect's reader failed: {reader.stderr.decode(errors='replace')[-2000:]}")
    report: dict[str, Any] = json.loads(reader.stdout)
    if "refusal" in report:
        raise InputError(report["refusal"])
    return report
