"""Cycle marks: which positions a client owns, which bits it writes there, and what a match is worth."""

from collections.abc import Sequence
from functools import lru_cache
from math import ceil, log2, sqrt

import numpy as np
from numpy.typing import NDArray

from fedcip_common.bound import DEFAULT_BOUND
from fedcip_common.config.models import MAX_CLIENTS, Watermark
from fedcip_common.crypto import keys
from fedcip_common.errors import InputError
from fedcip_common.model.layout import Integers, Layout
from fedcip_common.schema import Schema

PLANNED_FILES = 64
"""A perfect mark must reach the default bound in an audit of this many files."""
MAX_MARKED = 1 / 4
AFFORDABLE = 1 / 40
ROOMY_MARKED = 1 / 8
"""Shares of the main carriers: the most that the founders can mark, the most that they do unless the settings
ask for marks, and how far later members may take it."""
FEWEST_MARKED = 20_000
"""A smaller model has too few weights to spare."""
FULL_STRENGTH = 2.0
BUDGET = 0.01
"""The share of the variance of a pretrained model's outputs that marks may add."""
CHEAP = 1 / 150
"""Marks cost in proportion to their share and the square of their strength. Up to this share it is full."""


class MarkPlan(Schema):
    bits: int
    """The number of positions in each region. Zero if the model has no marks."""
    regions: int
    """How many members there is room for."""
    marked: float
    """The share of the main carriers that lies in the founders' regions."""
    strength: float = FULL_STRENGTH
    """A marked weight's size, in units of the RMS of its layer's unmarked weights."""


NO_MARKS = MarkPlan(bits=0, regions=MAX_CLIENTS, marked=0)


def bits_needed(clients: int, cycles: int, files: int) -> int:
    """For a perfect mark to reach the default bound, in an audit of so many files."""
    return ceil(log2(files * clients * cycles / DEFAULT_BOUND))


def plan_marks(
    carriers: int, clients: int, cycles: int, watermark: Watermark, sensitivity: float = 0
) -> MarkPlan:
    """`carriers` counts the weights of the main ones. A model that cannot afford marks gets none.

    `sensitivity` is that of a pretrained model's outputs to noise as large as those weights.
    """
    needed, bits = bits_needed(clients, cycles, PLANNED_FILES), watermark.bits
    cost = max(sensitivity * (1 + FULL_STRENGTH**2) / BUDGET, 1 / AFFORDABLE)
    affordable = (carriers >= FEWEST_MARKED) / cost
    room = int((MAX_MARKED if watermark.needs_marks else affordable) * carriers) // clients
    if bits is not None and bits < needed:
        raise InputError(
            f"watermark.bits: with {clients:,} clients and {cycles:,} cycles, a mark of {bits} bits could "
            f"match by chance. Use at least {needed}."
        )
    if bits is None:
        usual = 128 if clients <= 30 else 64 if clients <= 300 else 48
        bits = max(needed, min(usual, room))
    if bits > room and watermark.bits is None and watermark.alpha is None:
        return NO_MARKS
    if bits > room:
        raise InputError(
            f"The model has {carriers:,} weights that can carry marks, but {clients:,} clients with "
            f"{bits} bits each need {ceil(clients * bits / MAX_MARKED):,}. Use a larger model, or fewer "
            "clients or bits."
        )
    regions = max(clients, int(ROOMY_MARKED * carriers) // bits)
    marked = clients * bits / carriers
    strength = FULL_STRENGTH * (1 if watermark.needs_marks else min(1, sqrt(CHEAP / marked)))
    return MarkPlan(bits=bits, regions=regions, marked=marked, strength=strength)


def regions(region_key: bytes, layout: Layout, bits: int, count: int) -> Integers:
    """The positions of the first `count` regions, one region to a row. No two overlap."""
    if not bits:
        return np.empty((count, 0), np.int64)
    drawn = keys.draw_distinct(region_key, layout.main_size, count * bits)
    ends = np.cumsum([tensor.size for tensor in layout.main_carriers])
    offsets = np.array([layout.spans[tensor.name].stop for tensor in layout.main_carriers]) - ends
    return np.asarray(drawn + offsets[np.searchsorted(ends, drawn, side="right")]).reshape(count, bits)


def mark_bits(mark_key: bytes, bits: int, marks: Sequence[int]) -> NDArray[np.int8]:
    """A client's bits, as -1 and +1, with a row for each of these marks. They are numbered from 1."""
    runs = np.split(marks, np.flatnonzero(np.diff(marks) != 1) + 1)
    stream = np.concatenate([keys.stream(mark_key, run.size * bits, int(run[0] - 1) * bits) for run in runs])
    return (stream.reshape(len(marks), bits) & 1).astype(np.int8) * 2 - 1


@lru_cache(maxsize=4096)
def chance(matches: int, read: int) -> float:
    """The exact chance that `read` fair coins give at least `matches` heads."""
    ways = total = 1
    for misses in range(read - matches):
        ways = ways * (read - misses) // (misses + 1)
        total += ways
    return total / (1 << read)
