"""Has a file read by a process of its own, and maps the tensors that it writes out."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from functools import partial
from math import prod
from pathlib import Path

import numpy as np

from fedcip_common.errors import InputError
from fedcip_tracer.suspect.files import Kind
from fedcip_tracer.suspect.stored import Stored

_READERS = threading.BoundedSemaphore(min(4, os.cpu_count() or 1))
"""Each reader may load torch, so a burst of audits must not start one each."""


def read(path: Path, kind: Kind) -> tuple[dict[str, Stored], list[Path]]:
    """The file's tensors, and the other files that it drew on."""
    with _READERS, tempfile.TemporaryFile() as output:
        # -P keeps the working directory, where the suspect's other files may lie, off the import path.
        command = [sys.executable, "-P", "-m", "fedcip_tracer.suspect.reader"]
        reader = subprocess.run(
            [*command, kind, path.absolute(), str(output.fileno())],
            pass_fds=[output.fileno()],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            check=False,
        )
        if reader.returncode == -signal.SIGXCPU:
            raise InputError("it takes longer to read than any model of its size")
        if -reader.returncode in (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE):
            raise InputError("it is damaged in a way that crashed its reader")
        if reader.returncode:
            raise RuntimeError(
                f"The reader of {path} failed: {reader.stderr.decode(errors='replace')[-2000:]}"
            )
        report = json.loads(reader.stdout)
        if "refusal" in report:
            raise InputError(report["refusal"])
        data = np.asarray(np.memmap(output, mode="r")) if report["tensors"] else np.empty(0)

    tensors = {}
    for name, shape, dtype, start in report["tensors"]:
        values = np.frombuffer(data, dtype, prod(shape), start)
        tensors[name] = Stored(tuple(shape), partial(values.reshape, shape))
    return tensors, [Path(file) for file in report["external"]]
