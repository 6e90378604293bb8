"""Caps the memory and the processor time of the process that calls it."""

import resource
import time

import psutil

from fedcip_tracer.suspect import limits


class Caps:
    """They count from what the process has used when they are made."""

    def __init__(self) -> None:
        self._bytes, self._seconds = psutil.Process().memory_info().data, round(time.process_time())
        _limit(resource.RLIMIT_CORE, 0)

    def allow(self, size: int) -> None:
        """What `size` bytes of data need."""
        _limit(resource.RLIMIT_DATA, self._bytes + limits.reader_bytes(size))
        _limit(resource.RLIMIT_CPU, self._seconds + limits.reader_seconds(size))


def cap_time(seconds: int) -> None:
    """From now."""
    _limit(resource.RLIMIT_CPU, round(time.process_time()) + seconds)


def _limit(kind: int, amount: int) -> None:
    hard = resource.getrlimit(kind)[1]
    resource.setrlimit(kind, (amount if hard == resource.RLIM_INFINITY else min(amount, hard), hard))
