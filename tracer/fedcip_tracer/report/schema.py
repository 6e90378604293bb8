"""The result of an audit: the object that `fedcip trace --json` prints."""

from typing import Literal

from fedcip_common.schema import Schema

Verdict = Literal["named", "conflict", "sole-suspect", "narrowed", "no-evidence", "not-examined"]
Delivered = Literal["final", "training"]
Kind = Literal["weights", "probes", "triggers"]
"""A file holds a model, or a model's answers to probes or to text triggers."""


class FoundMark(Schema):
    """The newest mark found in one region."""

    writer: str
    cycle: int
    matches: int
    read: int
    chance: float
    """That a model without this mark would match it so well, before correction for the number of tests."""


class Source(Schema):
    """A delivery whose fingerprint was found."""

    member: str
    kind: Delivered
    score: float
    federation: str


class Leak(Schema):
    """What one suspect shows by itself."""

    name: str
    sha256: str
    verdict: Verdict
    accused: tuple[str, ...]
    candidates: tuple[str, ...]
    cycle: int | None
    wmdacc: float | None
    marks: tuple[FoundMark, ...]
    holders: tuple[str, ...]
    """Those who held all of `marks`."""
    recipient: str | None
    """The client whose training delivery this is, if it carries no other fingerprint."""
    final_scores: dict[str, float]
    training_scores: dict[str, float]
    notes: tuple[str, ...]
    sources: tuple[Source, ...] = ()
    mixed: bool = False
    """It was made from what more than one member held."""
    is_owners_copy: bool = False
    federations: tuple[str, ...] = ()
    """Those of which it shows evidence. The marks and the cycle are of the first."""
    lacking: tuple[str, ...] = ()
    """Why it could not be examined."""
    kind: Kind = "weights"

    @property
    def is_ours(self) -> bool:
        return self.verdict not in ("no-evidence", "not-examined")


class Thresholds(Schema):
    """Each is corrected for every test in the audit, so that chance passes it less often than the bound."""

    mark_chance: float
    final_score: float | None
    training_score: float | None


class LedgerSummary(Schema):
    commitment: bytes
    head: bytes
    entries: int
    closed: bool
    members: tuple[str, ...]
    revoked: tuple[str, ...]
    cohorts: dict[int, tuple[str, ...]]
    final_cycle: int
    name: str = ""
    """In an audit of several federations."""
    gap_since: int | None = None
    """From this checkpoint on, a restore of the server's kit has cost records."""


class Report(Schema):
    format: Literal["fedcip-report/1"] = "fedcip-report/1"
    verdict: Verdict
    accused: tuple[str, ...]
    candidates: tuple[str, ...]
    summary: str
    basis: str
    """The verdict's bound, or its assumption."""
    bound: float
    thresholds: Thresholds
    leaks: tuple[Leak, ...]
    ledger: LedgerSummary
    """Of the federation on which the verdict rests, or else of the first."""
    other_ledgers: tuple[LedgerSummary, ...] = ()
    rests_on: tuple[str, ...] = ()
    """The SHA-256 of the files behind the verdict. Any other that shows evidence points elsewhere."""

    @property
    def resting(self) -> list[Leak]:
        """The files behind the verdict."""
        return [leak for leak in self.leaks if leak.sha256 in self.rests_on]

    @property
    def ledgers(self) -> tuple[LedgerSummary, ...]:
        return self.ledger, *self.other_ledgers

    @property
    def members(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for ledger in self.ledgers for name in ledger.members))


class ProbeReport(Report):
    queries: int
    """How many inputs the suspect has answered."""
