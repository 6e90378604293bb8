"""Who was left out of a round, and the figures that the others report."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from math import isfinite
from statistics import fmean, median
from typing import NamedTuple

from fedcip_common.config.steering import Evaluation
from fedcip_common.kit.progress import Metrics
from fedcip_common.ledger.records import Fault
from fedcip_common.protocol.messages import Answer, Assessment

FENCE = 3
"""A value counts as no further from the next than so many times the range of the others."""


class Reported(NamedTuple):
    """One member's value of a metric."""

    value: float
    samples: int


Aggregate = Callable[[str, Mapping[str, Reported]], float | None]


def guarded_mean(reports: Collection[Reported]) -> float:
    """Weighted by samples. No member weighs more than the next largest, or lies far outside the others."""
    values, weights = map(list, zip(*sorted(reports), strict=True))
    if len(values) > 2:
        low, high = (
            max(FENCE * (rest[-1] - rest[0]), abs(median(rest))) for rest in (values[1:], values[:-1])
        )
        values[0], values[-1] = max(values[0], values[1] - low), min(values[-1], values[-2] + high)
    return fmean(values, _capped(weights))


def _capped(counts: list[int]) -> list[int]:
    most = min(sorted(counts)[-2:], default=0)
    return [min(each, most) for each in counts]


class MetricsCollector:
    """The figures of one round, or of the delivery of the final copies."""

    def __init__(self, cohort: Iterable[str], missing: dict[str, Fault], declared: Evaluation) -> None:
        self.cohort, self._declared = tuple(cohort), declared
        self.faults: dict[str, Fault] = {name: missing.get(name, "timeout") for name in self.cohort}
        """Everyone is at fault until a good reply has been counted."""
        self.bytes_down = self.bytes_up = 0
        self._evaluation: dict[str, dict[str, Reported]] = defaultdict(dict)
        self._training: dict[str, dict[str, Reported]] = defaultdict(dict)
        self._tested: list[int] = []
        self._wmdacc: list[float] = []
        self._start = time.monotonic()

    def count(self, client: str, assessment: Assessment) -> None:
        del self.faults[client]
        self._tested += [assessment.tested] if assessment.metrics else []
        self._wmdacc += [] if assessment.wmdacc is None else [assessment.wmdacc]
        for name, value in assessment.metrics.items() if assessment.tested else ():
            self._evaluation[name][client] = Reported(value, assessment.tested)

    def count_training(self, client: str, figures: Mapping[str, float], samples: int) -> None:
        for name, value in figures.items():
            self._training[name][client] = Reported(value, samples)

    def blame(self, client: str, answer: Fault | Answer) -> None:
        """An answer here is one of the wrong kind."""
        self.faults[client] = answer if isinstance(answer, str) else "malformed"

    @property
    def tested(self) -> int:
        return sum(_capped(self._tested))

    @property
    def reported_garbage(self) -> tuple[str, ...]:
        return tuple(name for name, fault in self.faults.items() if fault == "off-grid")

    def metrics(self, round_number: int | None, cycle: int, applied: bool, aggregate: Aggregate) -> Metrics:
        def aggregated(names: list[str], reports: Mapping[str, Mapping[str, Reported]]) -> dict[str, float]:
            values = {name: aggregate(name, reports[name]) for name in names if name in reports}
            return {name: float(each) for name, each in values.items() if each is not None and isfinite(each)}

        evaluation = aggregated(self._declared.names, self._evaluation)
        return Metrics(
            round=round_number,
            cycle=cycle,
            cohort=self.cohort,
            faults=self.faults,
            applied=applied,
            accuracy=evaluation.get("accuracy"),
            wmdacc=fmean(self._wmdacc) if self._wmdacc else None,
            evaluation=evaluation,
            training=aggregated(self._declared.train_names, self._training),
            bytes_down=self.bytes_down,
            bytes_up=self.bytes_up,
            seconds=round(time.monotonic() - self._start, 3),
        )
