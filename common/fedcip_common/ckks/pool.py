"""Spreads SEAL's work over a host's cores. Its bindings hold the GIL, so that takes processes.

The caller works too, in step with its helpers. The standard pools do not suit: one that forks makes every
page of a training process fault again, one that spawns runs the user's script, and both pass results through
a thread, which would wait for the GIL.
"""

import mmap
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from fedcip_common.files import in_memory

LARGEST_MESSAGE = 2**26
"""In bytes. Only what a message fills takes memory."""
MOST_CORES = 8
"""With more, the caller would do little but copy."""
LEAST_JOBS = 4
"""For each core. With fewer, a helper would not repay its start and its memory."""
_HELPERS_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    # Or glibc gives a block's memory back after each, and has it faulted in again.
    "MALLOC_MMAP_THRESHOLD_": str(2**24),
    "MALLOC_TRIM_THRESHOLD_": str(2**25),
}


class _Channel:
    """Between a process and its own child, which speak in turn. A message lies in memory that both have
    mapped, and a byte on a socket without a name says that it is there."""

    def __init__(self, end: socket.socket, memory: int) -> None:
        self._socket, self._memory = end, mmap.mmap(memory, LARGEST_MESSAGE, trackfd=False)
        os.close(memory)

    def send(self, item: object) -> None:
        self._memory.seek(0)
        pickler = pickle.Pickler(self._memory, pickle.HIGHEST_PROTOCOL)
        pickler.dispatch_table = {memoryview: lambda view: (memoryview, (pickle.PickleBuffer(view),))}
        pickler.dump(item)
        self._socket.sendall(b".")

    def receive(self) -> Any:
        if not self._socket.recv(1):
            raise EOFError("The process at the other end has gone.")
        item = pickle.loads(self._memory)
        if isinstance(item, Exception):
            raise item
        return item


class _Helper(_Channel):
    """Stays for later calls, and ends with its parent."""

    def __init__(self) -> None:
        (ours, theirs), memory = socket.socketpair(), in_memory()
        os.ftruncate(memory, LARGEST_MESSAGE)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(memory)],
                stdin=theirs.fileno(),
                pass_fds=[memory],
                env=os.environ | _HELPERS_ENVIRONMENT,
                process_group=0,  # Ctrl-C is the parent's to handle.
            )
        super().__init__(ours, memory)

    def end(self) -> None:
        self.process.kill()
        self.process.wait()
        self._socket.close()


_idle: list[_Helper] = []
os.register_at_fork(after_in_child=_idle.clear)


def parallel_map[Job, Result](
    work: Callable[[Job], Result], jobs: Sequence[Job], cores: int
) -> Iterator[Result]:
    """`map(work, jobs)` on so many cores. All three can be pickled."""
    cores = max(1, min(cores, MOST_CORES, len(jobs) // LEAST_JOBS))
    _idle[:] = [helper for helper in _idle if helper.process.poll() is None]
    helpers = [_idle.pop() if _idle else _Helper() for _ in range(cores - 1)]
    try:
        for start in range(0, len(jobs), cores):
            own, *others = jobs[start : start + cores]
            for helper, job in zip(helpers, others, strict=False):
                helper.send((None if start else work, job))
            yield from [work(own), *(helper.receive() for helper in helpers[: len(others)])]
    except BaseException:
        for helper in helpers:  # A result that nobody read must not be taken for the next call's.
            helper.end()
        raise
    _idle.extend(helpers)


def _help(parent: _Channel) -> None:
    work, job = parent.receive()
    while True:
        try:
            result = work(job)
        except Exception as error:
            result = error
        parent.send(result)
        other, job = parent.receive()
        work = other or work


if __name__ == "__main__":
    with suppress(EOFError, OSError):
        _help(_Channel(socket.socket(fileno=0), int(sys.argv[1])))
