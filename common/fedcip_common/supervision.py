"""Runs a command, and ends it and all its descendants when the process that asked for it ends in any way.

The supervisor is a process in a session of its own, which waits for its standard input to close. The kernel
does that even when the parent is killed outright. It adopts orphans too.
"""

import contextlib
import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

import psutil

PR_SET_CHILD_SUBREAPER = 36


@contextlib.contextmanager
def supervised(
    command: Sequence[str],
    environment: Mapping[str, str],
    output: IO[bytes] | int | None,
    scratch: Path | None = None,
    locks: Sequence[int] = (),
    cwd: Path | None = None,
) -> Iterator[subprocess.Popen[bytes]]:
    """Yields the supervisor, which ends with the command. It then removes `scratch` and frees `locks`."""
    with subprocess.Popen(
        [sys.executable, "-P", __file__, str(scratch or ""), *command],
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        env=environment,
        cwd=cwd,
        start_new_session=True,
        pass_fds=locks,
    ) as supervisor:
        try:
            yield supervisor
        finally:
            if supervisor.stdin:
                supervisor.stdin.close()
            supervisor.wait()


def _supervise(scratch: str, command: Sequence[str]) -> int:
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        while not select.select([sys.stdin], [], [], 0.2)[0]:
            ended, status = os.waitpid(-1, os.WNOHANG)
            if ended == child.pid:
                return os.waitstatus_to_exitcode(status)
        return 0
    finally:
        while descendants := psutil.Process().children(recursive=True):
            for process in descendants:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            with contextlib.suppress(ChildProcessError):
                os.wait()
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    sys.exit(_supervise(sys.argv[1], sys.argv[2:]))
