"""Has an ONNX file run by a process of its own, whose memory and time are capped as a reader's are."""

import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from multiprocessing import Pipe
from pathlib import Path

import numpy as np
import safetensors.numpy

from fedcip_common.errors import InputError
from fedcip_tracer.suspect import limits
from fedcip_tracer.suspect.files import sniff
from fedcip_tracer.suspect.stored import Array


@contextmanager
def started(path: Path) -> Iterator[Callable[[Mapping[str, Array]], Array]]:
    """Yields a function from a batch's inputs, by name, to its first output."""
    if not path.is_file() or sniff(path) != "onnx":
        raise InputError(f"{path} is no ONNX file. For a file of weights, use `fedcip trace`.")
    ours, theirs = Pipe()

    def receive() -> Array:
        try:
            reply = safetensors.numpy.load(ours.recv_bytes(limits.MAX_OUTPUT_BYTES))
        except EOFError, OSError:
            raise InputError(
                f"Cannot run {path}: it crashed, or passed the limits of time or size."
            ) from None
        if "refusal" in reply:
            raise InputError(f"Cannot run {path}: {reply['refusal'].tobytes().decode()}.")
        return reply["output"]

    def run(inputs: Mapping[str, Array]) -> Array:
        ours.send_bytes(safetensors.numpy.save({name: np.ascontiguousarray(x) for name, x in inputs.items()}))
        return receive()

    # -P keeps the working directory, where the suspect's other files may lie, off the import path.
    command = [
        sys.executable,
        "-P",
        "-m",
        "fedcip_tracer.suspect.runner",
        str(path.absolute()),
        str(theirs.fileno()),
    ]
    quiet = subprocess.DEVNULL
    with ours, subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=quiet, stdout=quiet) as runner:
        try:
            theirs.close()
            receive()
            yield run
        finally:
            runner.kill()
