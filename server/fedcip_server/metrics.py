"""Who was left out of a round, and the figures that the others report."""

import time
from collections.abc import Iterable

from fedcip_common.kit.progress import Metrics
from fedcip_common.ledger.records import Fault
from fedcip_common.protocol.messages import Answer, Evaluation


class MetricsCollector:
    """The figures of one round, or of the delivery of the final copies."""

    def __init__(self, cohort: Iterable[str], missing: dict[str, Fault]) -> None:
        self.cohort = tuple(cohort)
        self.faults: dict[str, Fault] = {name: missing.get(name, "timeout") for name in self.cohort}
        """Everyone is at fault until a good reply has been counted."""
        self.bytes_down = self.bytes_up = 0
        self._evaluations: list[Evaluation] = []
        self._start = time.monotonic()

    def count(self, client: str, evaluation: Evaluation) -> None:
        del self.faults[client]
        self._evaluations.append(evaluation)

    def blame(self, client: str, answer: Fault | Answer) -> None:
        """An answer here is one of the wrong kind."""
        self.faults[client] = answer if isinstance(answer, str) else "malformed"

    @property
    def reported_garbage(self) -> tuple[str, ...]:
        return tuple(name for name, fault in self.faults.items() if fault == "off-grid")

    def metrics(self, round_number: int | None, cycle: int, applied: bool) -> Metrics:
        return Metrics(
            round=round_number,
            cycle=cycle,
            cohort=self.cohort,
            faults=self.faults,
            applied=applied,
            accuracy=_mean((each.accuracy, each.tested) for each in self._evaluations),
            wmdacc=_mean((each.wmdacc, 1) for each in self._evaluations),
            bytes_down=self.bytes_down,
            bytes_up=self.bytes_up,
            seconds=round(time.monotonic() - self._start, 3),
        )


def _mean(weighted: Iterable[tuple[float | None, int]]) -> float | None:
    known = [(value, weight) for value, weight in weighted if value is not None and weight]
    return (
        sum(value * weight for value, weight in known) / sum(weight for _, weight in known) if known else None
    )
