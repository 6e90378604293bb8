"""The result of an audit: the object that `fedcip trace --json` prints."""

from typing import Literal

from fedcip_common.schema import Schema

Verdict = Literal["named", "conflict", "sole-suspect", "narrowed", "no-evidence"]


class FoundMark(Schema):
    """The newest mark found in one region."""

    writer: str
    cycle: int
    matches: int
    read: int
    chance: float
    """That a model without this mark would match it so well, before correction for the number of tests."""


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
    """The client whose training delivery this is, by its fingerprint."""
    final_scores: dict[str, float]
    training_scores: dict[str, float]
    notes: tuple[str, ...]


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
