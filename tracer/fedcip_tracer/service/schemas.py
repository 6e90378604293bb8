"""What the service and its clients send each other, besides reports and cases."""

import re
from datetime import datetime
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, StringConstraints

from fedcip_common.bound import DEFAULT_BOUND
from fedcip_common.errors import InputError
from fedcip_common.schema import Schema
from fedcip_tracer.report.schema import Verdict
from fedcip_tracer.report.text import printable

TOKEN_VARIABLE = "FEDCIP_TRACER_TOKEN"
AUDITOR_VARIABLE = "FEDCIP_AUDITOR"
AUDITOR_HEADER = "FedCIP-Auditor"
"""Who is asking, percent-encoded, for the log. It is taken on the word of whoever has the token."""
MAX_NAME = 255
MAX_NOTE = 2_000


def check_token(text: str, source: str) -> str:
    if not ((token := text.strip()) and token.isascii() and token.isprintable()):
        raise InputError(f"The token in {source} must be one line of printable ASCII.")
    return token


def one_line(text: str) -> str:
    """A name that cannot disturb a terminal or a log. Of a long one, the end is kept."""
    return printable(text[-MAX_NAME:]).strip()


def lines(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text.replace("\r\n", "\n")).strip()


class Body(Schema):
    model_config = ConfigDict(defer_build=False)  # FastAPI cannot use a deferred model as a parameter.


Title = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200), AfterValidator(one_line)
]


class NewCase(Body):
    title: Title
    bound: float = Field(DEFAULT_BOUND, description="The largest chance of a false finding.")
    key: str | None = Field(None, max_length=100, description="Requests with the same key open one case.")


class CaseChange(Body):
    title: Title | None = None
    closed: bool | None = Field(None, description="A closed case takes no files and no withdrawals.")


class LogFilter(Body):
    before: int | None = Field(None, ge=1, lt=2**63, description="Only entries with a lower id.")
    limit: int = Field(100, ge=1, le=10_000)
    case: Annotated[int | None, BeforeValidator(lambda given: given or None)] = None
    text: str = Field("", max_length=200, description="Only entries whose auditor or detail has this.")
    changes: bool = Field(False, description="Leave out what was only looked at.")


class Note(Body):
    note: Annotated[str, StringConstraints(max_length=MAX_NOTE), AfterValidator(lines)] = ""


class CaseSummary(Schema):
    id: int
    title: str
    opened: datetime
    files: int = Field(description="Those that count.")
    verdict: Verdict | None = Field(description="Null while the case is being judged again.")
    candidates: tuple[str, ...]
    closed: bool = False


class HeldLedger(Schema):
    name: str = Field(description="The federation's, if the tracer covers several.")
    commitment: bytes
    head: bytes
    entries: int
    closed: bool
    members: int
    has_owners_copy: bool = Field(description="Whether the ledger's last checkpoint is held.")
    problem: str | None = Field(description="Why what is now in the hand-over folder was not brought in.")
    news: tuple[str, ...] = Field(default=(), description="What bringing a hand-over in has just changed.")


class LogEntry(Schema):
    id: int
    time: datetime
    auditor: str | None = Field(description="Null if the request was not let in.")
    address: str
    request: str
    status: int
    action: str = Field("", description="The request in words.")
    detail: str


class Problem(Schema):
    detail: str
