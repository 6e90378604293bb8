"""What was measured in one suspect, before anything is concluded from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class RegionReading:
    read: int
    """How many of the region's weights have a sign. Pruned ones have none."""
    matches: Sequence[int]
    """With the mark of each cycle, from cycle 1 on."""


@dataclass(frozen=True)
class Scores:
    """Each client's largest absolute fingerprint score, and how many scores that was chosen from in all."""

    z: Mapping[str, float] = field(default_factory=dict)
    tests: int = 0


@dataclass(frozen=True)
class Measurement:
    name: str
    sha256: str
    regions: Mapping[str, RegionReading] = field(default_factory=dict)
    mark_tests: int = 0
    final: Scores = Scores()
    training: Scores = Scores()
    notes: Sequence[str] = ()
