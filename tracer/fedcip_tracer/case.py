"""A case: the files that an auditor has gathered about one leak. Its record is only ever added to."""

from datetime import datetime
from typing import Literal

from fedcip_common.schema import Schema
from fedcip_tracer.report.schema import Report


class Event(Schema):
    kind: Literal["added", "withdrawn"]
    name: str
    note: str
    """Where the file was found, or why it was withdrawn."""
    auditor: str
    time: datetime


class CaseFile(Schema):
    sha256: str
    name: str
    """Under which it was first added."""
    size: int
    withdrawn: bool
    events: tuple[Event, ...]


class Change(Schema):
    kind: Literal["renamed", "closed", "reopened"]
    former_title: str
    auditor: str
    time: datetime


class Case(Schema):
    id: int
    title: str
    bound: float
    auditor: str
    opened: datetime
    files: tuple[CaseFile, ...]
    changes: tuple[Change, ...] = ()
    closed: bool = False

    @property
    def counted(self) -> list[CaseFile]:
        return [file for file in self.files if not file.withdrawn]

    @property
    def withdrawn(self) -> list[CaseFile]:
        return [file for file in self.files if file.withdrawn]


class JudgedCase(Case):
    report: Report
    """Of the files that count, under the newest ledger."""
