"""The one source of a federation's secret randomness: the system's, unless a test has asked for a seed.

SEAL draws its key and its noise by itself. Decryption is exact, so neither changes any result.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager

_replays: list[tuple[str, dict[str, random.Random]]] = []


def source(purpose: str) -> random.Random:
    """Under a seed each purpose has its own stream, so that runs which differ in one share the others."""
    if not _replays:
        return random.SystemRandom()
    seed, streams = _replays[-1]
    return streams.get(purpose) or streams.setdefault(purpose, random.Random(f"{seed}/{purpose}"))


@contextmanager
def seeded(seed: int | str) -> Iterator[None]:
    """Keys, first weights, cohorts and training noise follow the seed in this process."""
    _replays.append((str(seed), {}))
    try:
        yield
    finally:
        _replays.pop()
