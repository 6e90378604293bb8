"""What one file shows. No I/O.

The rules:

1. Only a final copy's fingerprint accuses, since only that pattern is independent of what others hold.
2. Everyone whose fingerprint passes its threshold is a candidate, whatever the marks say. Two are a mix.
   The exception is a faint training score in the difference of another member's models.
3. A mark that none of those held adds its holders. Marks take no candidate away from a fingerprint.
4. Where every delivery had a fingerprint and none is found, marks narrow only if they are one model's, and
   never to one member: the file may be a mix, or no member's at all.
5. A file shows no evidence only if it was read whole, and searched with all that an audit needs.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from fedcip_common.kit.relatives import Missing
from fedcip_common.watermark.marks import chance
from fedcip_tracer.candidates import Lineage, Mark
from fedcip_tracer.evidence import Evidence
from fedcip_tracer.measurement import Measurement, RegionReading, Scores
from fedcip_tracer.report.schema import Delivered, FoundMark, Leak, Source, Thresholds, Verdict

TRACE = 0.5
"""A positive score below this share of another member's negative one is what that member brought out."""


@dataclass(frozen=True)
class Federation:
    """One of an audit's, with its place among the others."""

    evidence: Evidence
    lineage: Lineage
    family: bytes
    """The commitment of its oldest ancestor. Within a family, one name is one member."""
    generation: int


class _Finding:
    """Of one file, against one federation."""

    def __init__(self, federation: Federation, measured: Measurement, thresholds: Thresholds) -> None:
        self.federation, self.measured, self.lineage = federation, measured, federation.lineage
        self.terms, self.name = federation.evidence.terms, federation.evidence.name
        self.marks: list[Mark] = [
            (writer, number)
            for writer, reading in measured.regions.items()
            if (number := _newest_mark(reading, thresholds.mark_chance))
        ]
        final = _passing(measured.final.z, thresholds.final_score)
        training = _training_sources(measured.training, thresholds.training_score, final)
        found: dict[Delivered, dict[str, float]] = {"final": final, "training": training}
        self.sources = [
            Source(member=member, kind=kind, score=round(score, 2), federation=self.name)
            for kind, scores in found.items()
            for member, score in sorted(scores.items())
        ]
        self.is_triggered = measured.trigger_chance <= thresholds.mark_chance
        self.has_unknown_marks = any(map(self.lineage.is_unknown, self.marks))

    @property
    def is_ours(self) -> bool:
        return bool(self.marks or self.sources or self.is_triggered or self.measured.is_owners_copy)

    @property
    def rank(self) -> tuple[int, ...]:
        """A successor's model carries its predecessor's marks too, so the later federation tells more."""
        accuses = any(source.kind == "final" for source in self.sources)
        generation = self.federation.generation if self.is_ours else 0
        return (
            accuses,
            bool(self.sources),
            bool(self.marks),
            generation,
            bool(self.measured.regions or self.measured.notes),
        )

    def holders(self) -> frozenset[str]:
        holders = self.lineage.candidates(self.marks)
        is_reliable = len(holders) > 1 and self.lineage.are_of_one_model(self.marks)
        return holders if is_reliable or not self.terms.watermark.fingerprint else self.lineage.everyone

    def others(self, traced: set[str]) -> set[str]:
        """Who can have given the file the marks that none of these members held."""
        unheld = [holders for holders in map(self.lineage.holders, self.marks) if not holders & traced]
        return set().union(*unheld)

    def found_marks(self) -> tuple[FoundMark, ...]:
        readings, schedule = self.measured.regions, self.federation.evidence.schedule
        return tuple(
            FoundMark(
                writer=writer,
                cycle=schedule.cycle_of_mark(number),
                matches=(matches := readings[writer].matches[number]),
                read=readings[writer].read,
                chance=chance(matches, readings[writer].read),
            )
            for writer, number in self.marks
        )

    def newest(self) -> tuple[int | None, float | None]:
        """The newest mark's cycle, and the share of its bits that match."""
        if not self.marks:
            return None, None
        schedule, numbers = self.federation.evidence.schedule, (number for _, number in self.marks)
        newest = max(numbers, key=lambda number: (schedule.branch_of_mark(number), number))
        writers = self.lineage.federated_mark(newest, [name for name, each in self.marks if each == newest])
        matches = sum(self.measured.regions[writer].matches[newest] for writer in writers)
        cycle = schedule.cycle_of_mark(newest)
        return cycle, matches / (self.terms.marks.bits * len(writers))

    def notes(self) -> list[str]:
        notes, is_closed = list(self.measured.notes), self.federation.evidence.ledger.history.closing
        if self.has_unknown_marks and is_closed:
            notes.append("The ledger does not list its marks, so records were lost. Marks exclude nobody.")
        elif self.has_unknown_marks:
            notes.append("The file is newer than the ledger. Ask the server for its latest hand-over.")
        elif self.marks and all(map(self.lineage.is_in_a_gap, self.marks)):
            notes.append("Its marks stood when the server's kit was restored, so they exclude nobody.")
        return notes


def leak_of(
    federations: Sequence[Federation],
    measurements: Sequence[Measurement],
    thresholds: Thresholds,
    missing: Sequence[Missing],
) -> Leak:
    findings = [_Finding(*pair, thresholds) for pair in zip(federations, measurements, strict=True)]
    findings.sort(key=lambda finding: finding.rank, reverse=True)
    main, ours = findings[0], [finding for finding in findings if finding.is_ours]
    sources = [source for finding in ours for source in finding.sources]
    accused = {source.member for source in sources if source.kind == "final"}
    traced = {source.member for source in sources}
    is_owners_copy = not sources and any(each.measured.is_owners_copy for each in findings)

    mixed, candidates = False, set[str]()
    if sources:
        others = set().union(*(finding.others(traced) for finding in ours))
        families = {finding.federation.family for finding in ours}
        mixed, candidates = len(traced) > 1 or bool(others) or len(families) > 1, traced | others
        for finding in ours:
            if finding.has_unknown_marks and not accused:  # Its recipient's pattern may not have been tried.
                candidates |= finding.lineage.everyone
    elif not is_owners_copy:
        candidates = _holders(ours)

    # A missing successor's members may have held whatever has no fingerprint of this federation's.
    lacking = [each.advice for each in missing if not ours or (each.role == "successor" and not sources)]
    if not ours:
        lacking += dict.fromkeys(reason for each in measurements for reason in each.lacking)
    verdict = verdict_of(bool(ours), accused, candidates)
    if is_owners_copy or (mixed and verdict == "sole-suspect"):
        verdict = "narrowed"
    elif lacking:
        verdict = "not-examined"
    cycle, wmdacc = main.newest()
    return Leak(
        name=main.measured.name,
        sha256=main.measured.sha256,
        verdict=verdict,
        accused=tuple(sorted(accused)),
        candidates=() if verdict == "not-examined" else tuple(sorted(candidates)),
        cycle=cycle,
        wmdacc=wmdacc,
        marks=main.found_marks(),
        holders=tuple(sorted(main.lineage.candidates(main.marks))) if main.marks else (),
        recipient=sources[0].member if sources and verdict == "sole-suspect" else None,
        final_scores=_highest([each.final.z for each in measurements]),
        training_scores=_highest([each.training.z for each in measurements]),
        notes=tuple(main.notes()),
        sources=tuple(sources),
        mixed=mixed,
        is_owners_copy=is_owners_copy,
        federations=tuple(finding.name for finding in ours),
        lacking=tuple(lacking) if verdict == "not-examined" else (),
        kind=main.measured.kind,
    )


def verdict_of(is_ours: bool, accused: set[str], candidates: set[str]) -> Verdict:
    if accused:
        return "named"
    if not is_ours:
        return "no-evidence"
    if not candidates:
        return "conflict"
    return "sole-suspect" if len(candidates) == 1 else "narrowed"


def _holders(findings: Sequence[_Finding]) -> set[str]:
    """Within a family, the newest federation whose marks are found. Its members held the older marks too."""
    newest: dict[bytes, int] = {}
    for finding in findings:  # They come newest first.
        newest.setdefault(finding.federation.family, finding.federation.generation)
    latest = (each for each in findings if each.federation.generation == newest[each.federation.family])
    return set().union(*(finding.holders() for finding in latest))


def _newest_mark(reading: RegionReading, threshold: float) -> int | None:
    for number, matches in reversed(list(reading.matches.items())):
        if 2 * matches > reading.read and chance(matches, reading.read) <= threshold:
            return number
    return None


def _training_sources(scores: Scores, threshold: float | None, finals: Collection[str]) -> dict[str, float]:
    """Whoever subtracts its own model turns its own score negative, and the others' traces positive.

    Those are dropped only beside a member who is found in any case, or a leak could be hidden behind them.
    """
    passing = _passing(scores.z, threshold)

    def is_a_trace(name: str) -> bool:
        others = {*passing, *finals} - {name}
        return any(passing[name] < TRACE * scores.negative.get(other, 0) for other in others)

    subtracted = _passing(scores.negative, max(passing.values(), default=None))
    return subtracted | {name: z for name, z in passing.items() if not is_a_trace(name)}


def _passing(scores: Mapping[str, float], threshold: float | None) -> dict[str, float]:
    return {name: z for name, z in scores.items() if threshold is not None and z >= threshold}


def _highest(scores: Sequence[Mapping[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for each in scores for name in each)
    return {name: round(max(each.get(name, 0.0) for each in scores), 2) for name in names}
