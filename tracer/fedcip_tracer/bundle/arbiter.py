"""An arbiter's check of a bundle. It takes nothing in the statement on trust, and repeats the audit.

The chain: the commitment, which the arbiter has from elsewhere, binds the audit secret and the terms. The
terms name the keys that signed the statement and the ledger, and the digest of the initial weights. Nothing
but the owner's word vouches for the owner's copy, so the audit is also repeated without it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from itertools import product
from math import isclose
from pathlib import Path

from fedcip_common.errors import InputError
from fedcip_common.model.layout import Weights
from fedcip_common.schema import Schema
from fedcip_tracer.audit import Auditor
from fedcip_tracer.bundle.archive import Bundle, read_bundle
from fedcip_tracer.bundle.disclosure import read_disclosure
from fedcip_tracer.case import Case
from fedcip_tracer.evidence import Evidence, Scope
from fedcip_tracer.patterns import PatternSearch
from fedcip_tracer.report import text
from fedcip_tracer.report.schema import Leak, Report
from fedcip_tracer.suspect.loading import Suspect, load_suspects
from fedcip_tracer.transcripts import LOOKS, Transcript, read_transcript

TOLERANCE = 0.02
"""Of a score, as a share and absolutely. Another processor rounds differently."""
REPLAYED = 0.9
"""Of the threshold. Each look builds on the last, so another processor's rounding grows."""
FIRST_VERSION = {"verdict", "accused", "candidates", "bound", "sha256", "cycle", "marks"}
"""What is compared of a bundle of that version: its findings, and not its words or its scores, which
were weighted otherwise."""

Replay = Callable[[Transcript, Evidence], Weights]
"""Works out a transcript's direction anew, which takes the model's code."""


class Ruling(Schema):
    confirmed: bool
    differences: tuple[str, ...]
    """Where the statement departs from the arbiter's own audit."""
    report: Report
    """The arbiter's own."""
    without_owners_copy: Report
    on_the_owners_word: tuple[str, ...]
    """Those who are accused or left as sole suspect only if the owner's copy is genuine."""
    withdrawn: tuple[str, ...]
    """The digests of the files that the auditor left out."""


def verify(
    path: Path,
    suspects: Iterable[Path],
    disclosure: Path,
    commitments: Iterable[str],
    replay: Replay | None = None,
) -> Ruling:
    """Raises InputError if a signature, a digest or a commitment does not hold."""
    bundle = read_bundle(path)
    vouched = _vouched_for(bundle, commitments)
    scope, case = read_disclosure(disclosure, bundle), bundle.statement.case
    files = _match(case, suspects)
    report = Auditor(scope).audit(files, case.bound)
    for ledger in report.ledgers:
        if ledger.commitment not in vouched and any(ledger.name in leak.federations for leak in report.leaks):
            raise InputError(
                f"A finding rests on {ledger.name!r}. Give its commitment too, as it was published."
            )
    blindfolded = tuple(replace(evidence, owners_copy=None) for evidence in scope.federations)
    blind = Auditor(replace(scope, federations=blindfolded)).audit(files, case.bound)
    differences = list(_differences(case.report, report, bundle.statement.format == "fedcip-bundle/1"))
    if differences and (release := bundle.statement.release) != version("fedcip"):
        differences.append(f"The bundle says that FedCIP {release!r} made it. Try that release.")
    if replay:
        differences += _unsupported(report, scope, files, replay)
    return Ruling(
        confirmed=not differences,
        differences=tuple(differences),
        report=report,
        without_owners_copy=blind,
        on_the_owners_word=_lost(report, blind),
        withdrawn=tuple(file.sha256 for file in case.withdrawn),
    )


def _unsupported(report: Report, scope: Scope, files: Sequence[Suspect], replay: Replay) -> Iterator[str]:
    """A transcript's direction must follow from its probes and answers."""
    for (number, file), evidence in product(enumerate(files, 1), scope.federations):
        if transcript := read_transcript(file, evidence.terms):
            found = PatternSearch(evidence).along(replay(transcript, evidence), LOOKS).z
            for name in report.leaks[number - 1].accused:
                if found[name] < REPLAYED * (report.thresholds.final_score or 0):
                    yield f"The answers in file {number} give {name} a score of only {found[name]:.1f}."


def _match(case: Case, paths: Iterable[Path]) -> list[Suspect]:
    """The case's files that count, in its order and under its names."""
    given = {suspect.sha256: suspect for suspect in load_suspects(paths)}
    for sha256 in given.keys() - {file.sha256 for file in case.files}:
        raise InputError(
            f"{given[sha256].name} is not among the bundle's files: its SHA-256 is {sha256}. Give each as "
            "the auditor had it: an archive unopened, and a folder with the same models in it."
        )
    for file in case.counted:
        if file.sha256 not in given:
            raise InputError(f"The bundle's file {file.name!r} was not given. Its SHA-256 is {file.sha256}.")
    return [replace(given[file.sha256], name=file.name) for file in case.counted]


def _vouched_for(bundle: Bundle, commitments: Iterable[str]) -> set[bytes]:
    """A commitment binds its federation's terms, and those name its predecessor's."""
    terms, vouched = (
        {ledger.opening.commitment.hex(): each for each, ledger in bundle.federations},
        set[bytes](),
    )
    for given in (each.strip().lower() for each in commitments):
        if given not in terms:
            raise InputError(
                f"The bundle's ledger opens with another commitment than the one given: {', '.join(terms)}."
            )
        while given in terms:
            vouched.add(bytes.fromhex(given))
            after = terms[given].after
            given = after.commitment.hex() if after else ""
    return vouched


def _lost(report: Report, blind: Report) -> tuple[str, ...]:
    if report.verdict == "sole-suspect" and blind.candidates != report.candidates:
        return report.candidates
    return tuple(name for name in report.accused if name not in blind.accused)


def _differences(stated: Report, found: Report, is_first_version: bool) -> Iterator[str]:
    compared = FIRST_VERSION if is_first_version else None
    if fields := _differing(stated, found, compared):
        yield f"The statement differs from the audit in: {', '.join(fields)}."
    if len(stated.leaks) != len(found.leaks):
        yield "The statement reports on other files than the case holds."
    for number, pair in enumerate(zip(stated.leaks, found.leaks, strict=False), 1):
        if fields := _differing(*pair, compared):
            yield f"File {number} differs from the audit in: {', '.join(fields)}."


def _differing(stated: Report | Leak, found: Report | Leak, compared: set[str] | None) -> list[str]:
    first, second = (each.model_dump(include=compared, exclude={"leaks"}) for each in (stated, found))
    if compared and stated.verdict in ("named", "conflict"):
        del first["candidates"]  # It listed only the accused.
    return [
        field
        for field in first
        if not _agree(first[field], second[field], TOLERANCE if field.endswith("_scores") else 0)
    ]


def _agree(first: object, second: object, tolerance: float) -> bool:
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(
            _agree(first[key], second[key], tolerance) for key in first
        )
    if isinstance(first, float) and isinstance(second, float):
        return isclose(first, second, rel_tol=tolerance or 1e-9, abs_tol=tolerance)
    return first == second


def as_text(ruling: Ruling) -> str:
    blind = ruling.without_owners_copy
    lines = [
        "The bundle is confirmed." if ruling.confirmed else "The bundle is NOT confirmed.",
        *ruling.differences,
        *(
            f"Caution: the finding against {name} rests on the owner's copy, which cannot be checked."
            for name in ruling.on_the_owners_word
        ),
        "The secret opens the commitment, the owner signed the statement, the server signed the ledger, and "
        "the files are those listed.",
        "",
        "The audit, repeated:",
        text.as_text(ruling.report),
        "",
        f"Without the owner's copy, for which only the owner vouches: {blind.verdict}. {blind.summary}",
    ]
    if ruling.withdrawn:
        lines.append(f"Files that were withdrawn from the case, and not judged: {len(ruling.withdrawn):,}.")
    return "\n".join(lines)
