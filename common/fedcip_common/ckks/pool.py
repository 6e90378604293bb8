"""Spreads SEAL's work over a host's cores. Its bindings hold the GIL, so that takes processes.

The caller works too, in step with its helpers. The standard pools do not suit: one that forks makes every
page of a training process fault again, one that spawns runs the user's script, and both pass results through
a thread, which would wait for the GIL.
"""

import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

MOST_CORES = 8
"""With more, the caller would do little but copy."""
LEAST_JOBS = 4
"""For each core. With fewer, a helper would not repay its start and its memory."""


class _Channel:
    """Between a process and its own child, over a socket that has no name."""

    def __init__(self, end: socket.socket) -> None:
        with end:
            self.stream = end.makefile("rwb")

    def send(self, item: object) -> None:
        pickler = pickle.Pickler(self.stream, pickle.HIGHEST_PROTOCOL)
        pickler.dispatch_table = {memoryview: lambda view: (memoryview, (pickle.PickleBuffer(view),))}
        pickler.dump(item)
        self.stream.flush()

    def receive(self) -> Any:
        item = pickle.load(self.stream)
        if isinstance(item, Exception):
            raise item
        return item


class _Helper(_Channel):
    """Stays for later calls, and ends with its parent."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        super().__init__(ours)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=theirs.fileno(),
                env=os.environ | {"OMP_NUM_THREADS": "1"},
                process_group=0,  # Ctrl-C is the parent's to handle.
            )

    def end(self) -> None:
        self.process.kill()
        self.process.wait()
        with suppress(OSError):
            self.stream.close()


_idle: list[_Helper] = []
os.register_at_fork(after_in_child=_idle.clear)


def parallel_map[Job, Result](
    work: Callable[[Job], Result], jobs: Sequence[Job], cores: int
) -> Iterator[Result]:
    """`map(work, jobs)` on so many cores. All three can be pickled, and no job is callable."""
    cores = max(1, min(cores, MOST_CORES, len(jobs) // LEAST_JOBS))
    _idle[:] = [helper for helper in _idle if helper.process.poll() is None]
    helpers = [_idle.pop() if _idle else _Helper() for _ in range(cores - 1)]
    try:
        for helper in helpers:
            helper.send(work)
        for start in range(0, len(jobs), cores):
            own, *others = jobs[start : start + cores]
            for helper, job in zip(helpers, others, strict=False):
                helper.send(job)
            yield from [work(own), *(helper.receive() for helper in helpers[: len(others)])]
    except BaseException:
        for helper in helpers:  # A result that nobody read must not be taken for the next call's.
            helper.end()
        raise
    _idle.extend(helpers)


def _help(parent: _Channel) -> None:
    work = parent.receive()
    while True:
        item = parent.receive()
        if callable(item):
            work = item
            continue
        try:
            result = work(item)
        except Exception as error:
            result = error
        parent.send(result)


if __name__ == "__main__":
    with suppress(EOFError, OSError, pickle.UnpicklingError):
        _help(_Channel(socket.socket(fileno=0)))
