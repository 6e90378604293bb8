"""The curves of a run and who took part in it, ready to draw. No I/O."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from math import floor, log10
from typing import NamedTuple

from fedcip_common.kit.progress import Metrics
from fedcip_common.ledger.history import History

Curve = dict[int, float]
"""By round."""


def curves(metrics: Iterable[Metrics], history: History) -> dict[str, Curve]:
    """An evaluation belongs to the round that made the model, which is the one before it was sent."""
    found: dict[str, dict[str, Curve]] = {
        kind: defaultdict(dict) for kind in ("evaluation", "training", "run")
    }
    final = history.round_of[history.final.number] if history.final else history.done
    for each in (each for each in metrics if each.applied):
        for name, value in each.figures.items():
            if each.round:
                found["evaluation"][name][each.round - 1] = value
            else:
                found["evaluation"][name].setdefault(final, value)
        if each.round:
            for name, value in each.training.items():
                found["training"][name][each.round] = value
            for name, known in (("learning rate", each.learning_rate), ("seconds", each.seconds)):
                if known is not None:
                    found["run"][name][each.round] = known
    return {
        f"{kind}/{name}": dict(sorted(curve.items()))
        for kind, some in found.items()
        for name, curve in some.items()
    }


@dataclass(frozen=True)
class Axis:
    ticks: Sequence[float]

    @classmethod
    def around(cls, values: Iterable[float], finest: float = 0) -> Axis:
        """With about four round steps."""
        low, *_, high = sorted([*values] * 2)
        span = high - low or abs(high) or 1
        unit = 10.0 ** floor(log10(span / 4))
        step = max(finest, next(each * unit for each in (1, 2, 5, 10) if each * unit >= span / 5))
        first = floor(low / step)
        return cls([step * each for each in range(first, max(first + 1, -floor(-high / step)) + 1)])

    def share(self, value: float) -> float:
        return (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])


class Stretch(NamedTuple):
    """Consecutive rounds in which a member did the same."""

    first: int
    last: int
    fault: str | None


def participation(history: History) -> dict[str, list[Stretch]]:
    """A round that was held again shows a member's last attempt."""
    outcomes: dict[str, dict[int, str | None]] = {name: {} for name in history.members}
    for record in history.rounds:
        for name, fault in (
            *dict.fromkeys(record.uploads if record.checkpoint else ()).items(),
            *record.faults.items(),
        ):
            outcomes[name][record.round] = fault
    return {name: list(_stretches(each)) for name, each in outcomes.items()}


def _stretches(outcomes: dict[int, str | None]) -> Iterator[Stretch]:
    for (_, fault), group in groupby(
        enumerate(sorted(outcomes)), lambda each: (each[1] - each[0], outcomes[each[1]])
    ):
        rounds = [number for _, number in group]
        yield Stretch(rounds[0], rounds[-1], fault)
