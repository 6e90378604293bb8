"""Spreads SEAL's work over a host's cores. Its bindings hold the GIL, so that takes processes.

The caller works too, whenever the next result is not ready. The standard pools do not suit: one that forks
makes every page of a training process fault again, one that spawns runs the user's script, and both pass
results through a thread, which would wait for the GIL.
"""

import mmap
import os
import pickle
import select
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import cycle
from typing import Any

from fedcip_common.files import in_memory

LARGEST_MESSAGE = 2**26
"""In bytes. Only what a message fills takes memory."""
DEPTH = 3
"""So many jobs a helper has at once, so that it does not wait while the caller is busy."""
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
    """Between a process and its own child. A job lies in one of a few slots of memory that both have mapped,
    and its result takes its place. A byte on a socket without a name says that the next is there."""

    def __init__(self, end: socket.socket, memory: int) -> None:
        slots = [
            mmap.mmap(memory, LARGEST_MESSAGE, offset=number * LARGEST_MESSAGE, trackfd=False)
            for number in range(DEPTH)
        ]
        os.close(memory)
        self._socket, self._outgoing, self._incoming = end, cycle(slots), cycle(slots)

    def send(self, item: object) -> None:
        (slot := next(self._outgoing)).seek(0)
        pickler = pickle.Pickler(slot, pickle.HIGHEST_PROTOCOL)
        pickler.dispatch_table = {memoryview: lambda view: (memoryview, (pickle.PickleBuffer(view),))}
        pickler.dump(item)
        self._socket.sendall(b".")

    def receive(self) -> Any:
        if not self._socket.recv(1):
            raise EOFError("The process at the other end has gone.")
        item = pickle.loads(next(self._incoming))
        if isinstance(item, Exception):
            raise item
        return item


class _Helper(_Channel):
    """Stays for later calls, and ends with its parent."""

    def __init__(self) -> None:
        (ours, theirs), memory = socket.socketpair(), in_memory()
        os.ftruncate(memory, DEPTH * LARGEST_MESSAGE)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(memory)],
                stdin=theirs.fileno(),
                pass_fds=[memory],
                env=os.environ | _HELPERS_ENVIRONMENT,
                process_group=0,  # Ctrl-C is the parent's to handle.
            )
        super().__init__(ours, memory)

    def has_answered(self) -> bool:
        (poll := select.poll()).register(self._socket, select.POLLIN)
        return bool(poll.poll(0))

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
        yield from _shared(work, deque(jobs), helpers)
    except BaseException:
        for helper in helpers:  # A result that nobody read must not be taken for the next call's.
            helper.end()
        raise
    _idle.extend(helpers)


def _shared[Job, Result](
    work: Callable[[Job], Result], jobs: deque[Job], helpers: list[_Helper]
) -> Iterator[Result]:
    begun: deque[_Helper | tuple[Result]] = deque()
    """In the order of the jobs: who has each, or its result."""
    unsent = dict.fromkeys(helpers, work)
    while jobs or begun:
        for helper in helpers * DEPTH:
            if begun.count(helper) < min(DEPTH, len(jobs)):
                helper.send((unsent.pop(helper, None), jobs.popleft()))
                begun.append(helper)
        first = begun[0] if begun else None
        if isinstance(first, tuple):
            begun.popleft()
            yield first[0]
        elif first and (first.has_answered() or not jobs or len(begun) > DEPTH * (len(helpers) + 1)):
            begun.popleft()
            yield first.receive()
        else:
            begun.append((work(jobs.popleft()),))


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
