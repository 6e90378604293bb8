"""What the report's pictures show, as numbers. Positions are shares of a picture's width."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import log1p

from fedcip_tracer.report.schema import Report

MOST_ROWS = 24
"""A picture gives a row to this many members, and sums up the rest."""
MOST_STEPS = 10
MOST_LABELS = 16


@dataclass(frozen=True)
class Step:
    label: str
    left: int


@dataclass(frozen=True)
class MemberRow:
    name: str
    drawn: Sequence[int]
    """The cycles in whose cohort the member was."""
    files: Sequence[int]
    """Those of which it is a candidate."""
    status: str
    standing: str
    """The class by which the row is coloured."""


@dataclass(frozen=True)
class Narrowing:
    steps: Sequence[Step]
    """All members, each file's own candidates, and the verdict's. Of many files, those that leave fewest."""
    cycles: int
    final_cycle: int | None
    """Set if the picture has a column for the final model."""
    found: Sequence[int]
    """The cycles of the files' newest marks."""
    unknown: Sequence[int]
    """The cycles past the end of an open ledger."""
    rows: Sequence[MemberRow]
    hidden: int
    hidden_candidates: int


def narrowing(report: Report) -> Narrowing:
    """The cycles are those of the federation on which the verdict rests."""
    ledger = report.ledger
    own = {number: set(leak.candidates) for number, leak in enumerate(report.leaks, 1) if leak.is_ours}
    shown = sorted(sorted(own, key=lambda number: len(own[number]))[:MOST_STEPS])
    steps = [
        Step("All members", len(report.members)),
        *(Step(f"File {each}", len(own[each])) for each in shown),
    ]
    if report.accused and (len(own) > 1 or report.accused != report.candidates):
        steps.append(Step("Named", len(report.accused)))
    elif len(own) > 1:
        steps.append(Step("Together", len(report.candidates)))

    cohorts = {cycle: set(drawn) for cycle, drawn in ledger.cohorts.items()}
    marked = [leak for leak in report.leaks if leak.cycle and leak.federations[0] == ledger.name]
    for leak in marked:
        if leak.cycle == ledger.final_cycle:
            cohorts.setdefault(leak.cycle, set()).update(set(leak.holders) & set(ledger.members))
    found = sorted({leak.cycle for leak in marked if leak.cycle})
    cycles = max([1, *cohorts, *found])

    lasted, left = Counter(name for names in own.values() for name in names), set(report.candidates)
    order = sorted(
        report.members, key=lambda name: (name not in report.accused, name not in left, -lasted[name])
    )
    rows = [
        MemberRow(
            name,
            [cycle for cycle, drawn in cohorts.items() if name in drawn],
            [number for number, names in own.items() if name in names],
            *_status(name, report, own),
        )
        for name in order[:MOST_ROWS]
    ]
    hidden = order[MOST_ROWS:]
    final_cycle = cycles if cycles == ledger.final_cycle else None
    unknown = () if ledger.closed else range(max(ledger.cohorts, default=0) + 1, cycles + 1)
    return Narrowing(
        steps, cycles, final_cycle, found, unknown, rows, len(hidden), len(left.intersection(hidden))
    )


def _status(name: str, report: Report, own: Mapping[int, set[str]]) -> tuple[str, str]:
    if name in report.accused:
        return "Named", "named"
    if name in report.candidates and report.verdict not in ("named", "conflict"):
        return "Candidate", "candidate"
    for number, names in own.items():
        is_apart = report.verdict == "conflict" or (report.accused and names.isdisjoint(report.accused))
        if name in names and (is_apart or name in report.candidates):
            return f"Candidate for file {number}", "candidate"
    if report.accused or report.verdict == "conflict" or not report.candidates:
        return "Not named" if report.accused else "Out", "out"
    ruling = (number for number, names in own.items() if names and name not in names)
    return f"Out at file {next(ruling)}", "out"


def labels(last: int, most: int = MOST_LABELS) -> range:
    """Round numbers up to `last`, few enough to print side by side."""
    steps = (digit * 10**power for power in range(len(str(last)) + 1) for digit in (1, 2, 5))
    step = next(step for step in steps if last // step <= most)
    return range(step, last + 1, step)


def cells(columns: Iterable[int], of: int) -> str:
    """An SVG path with a box in each of these columns, which count from 1 and are one unit wide."""
    gap = 0.06 if of <= 60 else 0.12 if of <= 150 else 0
    return "".join(f"M{column - 1 + gap:g} 0h{1 - 2 * gap:g}v1h{2 * gap - 1:g}z" for column in columns)


@dataclass(frozen=True)
class Score:
    name: str
    value: float
    file: int
    counts: bool
    """Whether a finding rests on it."""


@dataclass(frozen=True)
class ScoreChart:
    scores: Sequence[Score]
    """Each member's highest in any file, highest first."""
    threshold: float

    @property
    def rows(self) -> Sequence[Score]:
        return self.scores[: max(MOST_ROWS, sum(score.counts for score in self.scores))]

    @property
    def rest(self) -> Sequence[Score]:
        return self.scores[len(self.rows) :]

    @property
    def top(self) -> float:
        return 1.15 * max(self.scores[0].value, 2 * self.threshold)

    @property
    def ticks(self) -> list[int]:
        """Without those that the threshold's label would cover."""
        return [
            tick
            for tick in (0, 1, 3, 10, 30, 100, 300, 1000, 3000)
            if self.place(tick) < 0.97 and abs(self.place(tick) - self.place(self.threshold)) > 0.12
        ]

    def place(self, value: float) -> float:
        """Logarithmic, since a leaker's score may be a hundred times anyone else's."""
        return log1p(value) / log1p(self.top)


def final_scores(report: Report) -> ScoreChart | None:
    scores = [leak.final_scores for leak in report.leaks]
    return _chart(scores, report.thresholds.final_score, set(report.accused))


def training_scores(report: Report) -> ScoreChart | None:
    scores = [leak.training_scores for leak in report.leaks]
    recipients = {each.member for leak in report.leaks for each in leak.sources if each.kind == "training"}
    return _chart(scores, report.thresholds.training_score, recipients)


def _chart(
    files: Sequence[Mapping[str, float]], threshold: float | None, counted: set[str]
) -> ScoreChart | None:
    best: dict[str, Score] = {}
    for file, scores in enumerate(files, 1):
        for name, value in scores.items():
            if name not in best or value > best[name].value:
                best[name] = Score(name, value, file, name in counted)
    if threshold is None or not best:
        return None
    return ScoreChart(sorted(best.values(), key=lambda score: -score.value), threshold)
