"""From measurements to a verdict. No I/O.

The rules:

1. Every threshold is corrected for every test made in the audit.
2. Only a final copy's fingerprint accuses, since only that pattern is independent of what others hold.
3. A training delivery's fingerprint can single out a candidate, if nobody else's score comes near it.
4. A file with no evidence excludes nobody.
"""

from collections.abc import Iterable, Mapping, Sequence
from math import log, sqrt

from fedcip_common.errors import InputError
from fedcip_common.ledger import Ledger
from fedcip_common.marks import DEFAULT_BOUND, chance
from fedcip_common.terms import Terms
from fedcip_tracer import wording
from fedcip_tracer.candidates import Lineage
from fedcip_tracer.measurement import Measurement, RegionReading
from fedcip_tracer.report import FoundMark, Leak, LedgerSummary, Report, Thresholds, Verdict

MARGIN = 2.0
"""How many times a training score must exceed any other significant one."""
LOOSEST_BOUND = 0.01


def judge(
    terms: Terms, ledger: Ledger, measurements: Iterable[Measurement], bound: float = DEFAULT_BOUND
) -> Report:
    """The same file twice counts once."""
    check_bound(bound)
    files: dict[str, Measurement] = {}
    for measurement in measurements:
        files.setdefault(measurement.sha256, measurement)
    thresholds = Thresholds(
        mark_chance=bound / max(1, sum(each.mark_tests for each in files.values())),
        final_score=score_threshold(sum(each.final.tests for each in files.values()), bound),
        training_score=score_threshold(sum(each.training.tests for each in files.values()), bound),
    )
    history, lineage = ledger.history, Lineage(ledger.history)
    leaks = tuple(_leak(each, lineage, thresholds, terms.marks.bits) for each in files.values())

    verdict, accused, candidates = conclude(leaks, lineage.everyone)
    return Report(
        verdict=verdict,
        accused=accused,
        candidates=candidates,
        summary=wording.summary(verdict, candidates, len(lineage.everyone)),
        basis=wording.basis(verdict, bound, closed=history.closing is not None),
        bound=bound,
        thresholds=thresholds,
        leaks=leaks,
        ledger=LedgerSummary(
            commitment=ledger.opening.commitment,
            head=ledger.head.digest,
            entries=ledger.head.entries,
            closed=history.closing is not None,
            members=tuple(history.members),
            revoked=tuple(sorted(history.revoked)),
            cohorts={cycle: cohort.drawn for cycle, cohort in history.cohorts.items()},
            final_cycle=terms.federation.schedule.final_cycle,
        ),
    )


def check_bound(bound: float) -> None:
    if not 1e-100 <= bound <= LOOSEST_BOUND:
        raise InputError(f"The bound must be from 1e-100 to {LOOSEST_BOUND}, not {bound}.")


def conclude(
    leaks: Sequence[Leak], everyone: frozenset[str]
) -> tuple[Verdict, tuple[str, ...], tuple[str, ...]]:
    """What these files show together: the verdict, the accused and the candidates."""
    ours = [leak for leak in leaks if leak.verdict != "no-evidence"]
    accused = tuple(sorted({name for leak in leaks for name in leak.accused}))
    common = everyone.intersection(*(leak.candidates for leak in ours)) if ours else ()
    candidates = accused or tuple(sorted(common))
    return _verdict(bool(ours), accused, candidates), accused, candidates


def score_threshold(tests: int, bound: float) -> float | None:
    """The z at which tests * 2 exp(-z**2 / 2) is the bound."""
    return sqrt(2 * log(2 * tests / bound)) if tests else None


def _verdict(is_ours: bool, accused: tuple[str, ...], candidates: tuple[str, ...]) -> Verdict:
    if accused:
        return "named"
    if not is_ours:
        return "no-evidence"
    if not candidates:
        return "conflict"
    return "sole-suspect" if len(candidates) == 1 else "narrowed"


def _leak(measured: Measurement, lineage: Lineage, thresholds: Thresholds, bits: int) -> Leak:
    marks = [
        mark
        for writer, reading in measured.regions.items()
        if (mark := _newest_mark(writer, reading, thresholds.mark_chance))
    ]
    newest = {mark.writer: mark.cycle for mark in marks}
    holders = lineage.candidates(newest)
    accused = tuple(sorted(_significant(measured.final.z, thresholds.final_score)))
    trained = _significant(measured.training.z, thresholds.training_score)
    notes = list(measured.notes)

    recipient = None
    if any(map(lineage.is_past_the_ledger, newest.items())):
        notes.append("The file is newer than the ledger. Ask the server for its latest hand-over.")
    elif trained and not accused:
        first, *others = sorted(trained, key=trained.__getitem__, reverse=True)
        if first in holders and all(MARGIN * trained[other] <= trained[first] for other in others):
            recipient = first

    cycle, wmdacc = max(newest.values(), default=None), None
    if cycle is not None:
        writers = lineage.federated_mark(cycle, [writer for writer in newest if newest[writer] == cycle])
        wmdacc = sum(measured.regions[writer].matches[cycle - 1] for writer in writers) / (
            bits * len(writers)
        )

    is_ours = bool(accused or marks or trained)
    candidates = accused or ((recipient,) if recipient else tuple(sorted(holders)) if is_ours else ())
    return Leak(
        name=measured.name,
        sha256=measured.sha256,
        verdict=_verdict(is_ours, accused, candidates),
        accused=accused,
        candidates=candidates,
        cycle=cycle,
        wmdacc=wmdacc,
        marks=tuple(marks),
        holders=tuple(sorted(holders)) if marks else (),
        recipient=recipient,
        final_scores={name: round(z, 2) for name, z in measured.final.z.items()},
        training_scores={name: round(z, 2) for name, z in measured.training.z.items()},
        notes=tuple(notes),
    )


def _newest_mark(writer: str, reading: RegionReading, threshold: float) -> FoundMark | None:
    for cycle, matches in reversed(list(enumerate(reading.matches, 1))):
        if 2 * matches > reading.read and (odds := chance(matches, reading.read)) <= threshold:
            return FoundMark(writer=writer, cycle=cycle, matches=matches, read=reading.read, chance=odds)
    return None


def _significant(scores: Mapping[str, float], threshold: float | None) -> dict[str, float]:
    return {name: z for name, z in scores.items() if threshold is not None and z >= threshold}
