"""From measurements to a verdict. No I/O. `findings` has the rules for one file, and these join them.

The rules:

1. Every threshold is corrected for every test made in the audit, in all its federations.
2. Whoever is traced by a fingerprint in any file is a candidate, whatever the other files say.
3. A verdict rests on the files that agree with it. The others are said to point elsewhere.
4. A file with no evidence excludes nobody, and neither does the owner's copy.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from fedcip_common.bound import DEFAULT_BOUND, LOOSEST_BOUND, score_threshold
from fedcip_common.errors import InputError
from fedcip_tracer.candidates import Lineage
from fedcip_tracer.evidence import Evidence, Scope
from fedcip_tracer.findings import Federation, leak_of, verdict_of
from fedcip_tracer.measurement import Measurement
from fedcip_tracer.report import text
from fedcip_tracer.report.schema import Leak, LedgerSummary, Report, Thresholds, Verdict


@dataclass(frozen=True)
class Conclusion:
    verdict: Verdict
    accused: set[str]
    candidates: set[str]
    rests_on: Sequence[Leak]


def judge(scope: Scope, examined: Iterable[Sequence[Measurement]], bound: float = DEFAULT_BOUND) -> Report:
    """Each file has a measurement for each federation. The same file twice counts once."""
    check_bound(bound)
    files: dict[str, Sequence[Measurement]] = {}
    for measurements in examined:
        files.setdefault(measurements[0].sha256, measurements)
    every = [each for measurements in files.values() for each in measurements]
    thresholds = Thresholds(
        mark_chance=bound / max(1, sum(each.mark_tests for each in every)),
        final_score=score_threshold(sum(each.final.tests for each in every), bound),
        training_score=score_threshold(sum(each.training.tests for each in every), bound),
    )
    federations = _related(scope.federations)
    leaks = [leak_of(federations, each, thresholds, scope.missing) for each in files.values()]
    families = {each.evidence.name: each.family for each in federations}
    return report_of(leaks, [_summary(each) for each in scope.federations], families, thresholds, bound)


def report_of(
    leaks: Sequence[Leak],
    ledgers: Sequence[LedgerSummary],
    families: Mapping[str, bytes],
    thresholds: Thresholds,
    bound: float,
) -> Report:
    found = conclude(leaks, families)
    main = found.rests_on[0].federations[0] if found.rests_on else ledgers[0].name
    ledger, *others = sorted(ledgers, key=lambda each: each.name != main)
    report = Report(
        verdict=found.verdict,
        accused=tuple(sorted(found.accused)),
        candidates=tuple(sorted(found.candidates)),
        summary="",
        basis="",
        bound=bound,
        thresholds=thresholds,
        leaks=tuple(leaks),
        ledger=ledger,
        other_ledgers=tuple(others),
        rests_on=tuple(leak.sha256 for leak in found.rests_on),
    )
    return report.model_copy(update={"summary": text.summary(report), "basis": text.basis(report)})


def conclude(leaks: Sequence[Leak], families: Mapping[str, bytes]) -> Conclusion:
    """What these files show together. `families` gives each federation's, by name."""
    ours = [leak for leak in leaks if leak.is_ours]
    held = [leak for leak in ours if not leak.is_owners_copy]
    accused = {name for leak in held for name in leak.accused}
    traced = {source.member for leak in held for source in leak.sources}
    if accused:
        return Conclusion("named", accused, traced, [leak for leak in held if leak.accused])
    if not ours:
        is_whole = all(leak.verdict == "no-evidence" for leak in leaks)
        return Conclusion("no-evidence" if is_whole else "not-examined", set(), set(), [])
    if not held:
        return Conclusion("narrowed", set(), set(), ours)
    if len(held) == 1:
        return Conclusion(held[0].verdict, set(), set(held[0].candidates), held)
    common = set.intersection(*(set(leak.candidates) for leak in held))
    is_one_family = len({families[name] for leak in held for name in leak.federations}) == 1
    if not (is_one_family and common):
        return Conclusion("conflict", set(), traced, held)
    if any(leak.mixed for leak in held):  # The files need have no one leaker in common.
        mixed = {name for leak in held if leak.mixed for name in leak.candidates}
        return Conclusion("narrowed", set(), common | traced | mixed, held)
    return Conclusion(verdict_of(True, set(), common | traced), set(), common | traced, held)


def check_bound(bound: float) -> None:
    if not 1e-100 <= bound <= LOOSEST_BOUND:
        raise InputError(f"The bound must be from 1e-100 to {LOOSEST_BOUND}, not {bound}.")


def _related(federations: Sequence[Evidence]) -> list[Federation]:
    by_commitment = {each.ledger.opening.commitment: each for each in federations}

    def ancestry(commitment: bytes) -> list[bytes]:
        """From the federation itself back to the oldest that is known."""
        after = by_commitment[commitment].terms.after if commitment in by_commitment else None
        return [commitment, *(ancestry(after.commitment) if after else [])]

    lines, related = {commitment: ancestry(commitment) for commitment in by_commitment}, []
    for commitment, evidence in by_commitment.items():
        heirs = frozenset(
            name
            for other, line in lines.items()
            if commitment in line[1:]
            for name in by_commitment[other].ledger.history.members
        )
        lineage = Lineage(evidence.ledger.history, evidence.schedule, heirs, evidence.ordered)
        related.append(Federation(evidence, lineage, lines[commitment][-1], len(lines[commitment])))
    return related


def _summary(evidence: Evidence) -> LedgerSummary:
    ledger, history = evidence.ledger, evidence.ledger.history
    return LedgerSummary(
        commitment=ledger.opening.commitment,
        head=ledger.head.digest,
        entries=ledger.head.entries,
        closed=history.closing is not None,
        members=tuple(history.members),
        revoked=tuple(sorted(history.revoked)),
        cohorts={cycle: tuple(sorted(drawn)) for cycle, drawn in history.ever_drawn.items()},
        final_cycle=evidence.terms.schedule(evidence.terms.steering(history).rounds).final_cycle,
        name=evidence.name,
        gap_since=history.lost.since if history.lost else None,
    )
