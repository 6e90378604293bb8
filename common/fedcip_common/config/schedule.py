"""Rounds, cycles, cohorts and shares, as pure arithmetic. Rounds and cycles count from 1."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from math import ceil

MIN_UPLOADS = 3
"""In a sum of two, each client could subtract its own update and read the other's."""
MAX_SHARE = 0.5
EXTENSION = 2**32
"""The marks of cycles that an amendment has added are numbered from multiples of this."""


@dataclass(frozen=True)
class Schedule:
    rounds: int
    cycle_rounds: int
    planned: int | None = None
    """The rounds in the terms, if they may have been amended. Marks keep the numbers that those gave."""

    def cycle_of(self, round_number: int) -> int:
        return (round_number - 1) // self.cycle_rounds + 1

    @property
    def cycles(self) -> int:
        return self.cycle_of(self.rounds)

    @property
    def final_cycle(self) -> int:
        """The final model goes to every member, so its marks are those of a cycle of their own."""
        return self.cycles + 1

    def mark_written_in(self, round_number: int, branch: int = 0) -> int:
        """A mark belongs to the cycle whose cohort will receive the round's result."""
        cycle = self.final_cycle if round_number == self.rounds else self.cycle_of(round_number + 1)
        return self._mark(branch, cycle)

    def marks(self, branches: int) -> list[int]:
        """All that may have been written, oldest first."""
        return [self._mark(each, cycle + 1) for each in range(branches) for cycle in range(self.final_cycle)]

    def cycle_of_mark(self, mark: int) -> int:
        return mark % EXTENSION if mark > EXTENSION else (mark - 1) % self._stride + 1

    def branch_of_mark(self, mark: int) -> int:
        return mark // EXTENSION - 1 if mark > EXTENSION else (mark - 1) // self._stride

    def _mark(self, branch: int, cycle: int) -> int:
        """Its number is its cycle's. After a gap the numbers go on from the last, so none is used twice."""
        return cycle + (branch * self._stride if cycle <= self._stride else (branch + 1) * EXTENSION)

    @property
    def _stride(self) -> int:
        return self.cycle_of(self.planned or self.rounds) + 1


def cohort_size(fraction: float, members: int) -> int:
    return ceil(round(fraction * members, 9))


def drawn_size(fraction: float, members: int) -> int:
    """How many the server draws: never too few to hide each other's updates."""
    return max(MIN_UPLOADS, cohort_size(fraction, members))


def hides_each(summed: Collection[float]) -> bool:
    """Whether a sum of uploads with these shares may be shown: it has enough, and none outweighs the rest."""
    return len(summed) >= MIN_UPLOADS and max(summed) <= MAX_SHARE * sum(summed) * (1 + 1e-9)


def shares(samples: Mapping[str, int]) -> dict[str, float]:
    """Each client's share of the samples. What one has above a half goes to the others, in proportion."""
    total, most = sum(samples.values()), max(samples.values())
    if most <= MAX_SHARE * total:
        return {name: count / total for name, count in samples.items()}
    return {
        name: MAX_SHARE if count == most else (1 - MAX_SHARE) * count / (total - most)
        for name, count in samples.items()
    }
