"""What was measured in one suspect, before anything is concluded from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fedcip_tracer.report.schema import Kind

METHOD = 7
"""Goes up whenever a file would be measured otherwise, so that no stored measurement is used."""


@dataclass(frozen=True)
class RegionReading:
    read: int
    """How many of the region's weights have a sign. Pruned ones have none."""
    matches: Mapping[int, int]
    """With each of the member's marks, by number and oldest first."""


@dataclass(frozen=True)
class Scores:
    """Each client's largest fingerprint score, and how many scores that was chosen from in all."""

    z: Mapping[str, float] = field(default_factory=dict)
    tests: int = 0
    negative: Mapping[str, float] = field(default_factory=dict)
    """For training deliveries, the size of each client's most negative score."""


@dataclass(frozen=True)
class Measurement:
    """Against one federation."""

    name: str
    sha256: str
    regions: Mapping[str, RegionReading] = field(default_factory=dict)
    mark_tests: int = 0
    final: Scores = Scores()
    training: Scores = Scores()
    notes: Sequence[str] = ()
    is_owners_copy: bool = False
    lacking: Sequence[str] = ()
    """Why finding nothing would prove nothing."""
    kind: Kind = "weights"
    trigger_chance: float = 1.0
    """That a classifier which never learnt the text triggers would match them so well."""


Measurements = tuple[Measurement, ...]
"""Of one suspect, against each of an audit's federations."""
