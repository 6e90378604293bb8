"""Cases, measurements and the log, in SQLite. A method that writes returns once its rows are on disk."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

import sqlalchemy as sql
from pydantic import TypeAdapter
from sqlalchemy import Column, Float, ForeignKey, Integer, LargeBinary, Table, Text

from fedcip_common.errors import InputError
from fedcip_tracer.case import Case, CaseFile, Change, Event
from fedcip_tracer.measurement import Measurements
from fedcip_tracer.service.actions import in_words
from fedcip_tracer.service.errors import NotFoundError
from fedcip_tracer.service.schemas import LogEntry, LogFilter, NewCase

VERSION = 2
"""Of the tables, kept as SQLite's `user_version`. Version 1 lacks some, which opening it adds."""

_metadata = sql.MetaData()


def _table(name: str, *columns: Column[Any]) -> Table:
    number, time = Column("id", Integer, primary_key=True), Column("time", Text, nullable=False)
    return Table(name, _metadata, number, time, Column("auditor", Text), *columns)


_cases = _table("cases", Column("title", Text, nullable=False), Column("bound", Float, nullable=False))
_events = _table(
    "events",
    Column("case_id", Integer, ForeignKey("cases.id"), nullable=False, index=True),
    Column("size", Integer, nullable=False),
    *(Column(name, Text, nullable=False) for name in ("kind", "sha256", "name", "note")),
)
_changes = _table(
    "changes",
    Column("case_id", Integer, ForeignKey("cases.id"), nullable=False, index=True),
    *(Column(name, Text, nullable=False) for name in ("kind", "former_title")),
)
_keys = Table("keys", _metadata, Column("key", Text, primary_key=True), Column("case_id", Integer))
_sessions = Table(
    "sessions",
    _metadata,
    Column("digest", LargeBinary, primary_key=True),
    Column("auditor", Text, nullable=False),
    Column("expiry", Float, nullable=False),
)
_log = _table(
    "log",
    Column("status", Integer, nullable=False),
    *(Column(name, Text, nullable=False) for name in ("address", "request", "detail")),
)
# A cache. `basis` names the release and the hand-over with which the file was measured.
_measurements = Table(
    "measurements",
    _metadata,
    Column("sha256", Text, primary_key=True),
    Column("basis", Text, nullable=False),
    Column("content", LargeBinary, nullable=False),
)
_MEASUREMENTS = TypeAdapter(Measurements)


@dataclass(frozen=True)
class FileRecord:
    sha256: str
    name: str
    size: int


class Database:
    def __init__(self, path: Path) -> None:
        path.touch(0o600)  # SQLite gives its journal the same mode.
        url = sql.URL.create("sqlite", database=str(path))
        self._engine = sql.create_engine(url, connect_args={"timeout": 60}, max_overflow=-1)
        sql.event.listen(self._engine, "connect", _configure)
        try:
            with self._engine.begin() as connection:
                if connection.exec_driver_sql("PRAGMA user_version").scalar_one() > VERSION:
                    raise InputError(f"The cases in {path} are from a later release. Upgrade FedCIP.")
                _metadata.create_all(connection)
                connection.exec_driver_sql(f"PRAGMA user_version = {VERSION}")
        except sql.exc.DatabaseError as error:
            raise InputError(f"Cannot use the cases in {path}: {error.orig}.") from error

    def close(self) -> None:
        self._engine.dispose()

    def open_case(self, new: NewCase, auditor: str) -> int:
        with self._engine.begin() as connection:
            insert = _cases.insert().values(time=_now(), auditor=auditor, title=new.title, bound=new.bound)
            number: int = connection.execute(insert.returning(_cases.c.id)).scalar_one()
            # The insert has taken the database's lock, so the other request's key is in sight.
            if new.key and (earlier := connection.scalar(sql.select(_keys.c.case_id).filter_by(key=new.key))):
                connection.rollback()
                return int(earlier)
            if new.key:
                connection.execute(_keys.insert(), {"key": new.key, "case_id": number})
        return number

    def change(self, case: Case, kind: str, auditor: str, title: str) -> None:
        row = {"case_id": case.id, "kind": kind, "former_title": case.title, "auditor": auditor}
        with self._engine.begin() as connection:
            connection.execute(_changes.insert(), row | {"time": _now()})
            connection.execute(_cases.update().filter_by(id=case.id).values(title=title))

    def record(
        self,
        case: int,
        kind: Literal["added", "withdrawn"],
        files: Iterable[FileRecord],
        note: str,
        auditor: str,
    ) -> None:
        shared = {"case_id": case, "kind": kind, "note": note, "auditor": auditor, "time": _now()}
        with self._engine.begin() as connection:
            connection.execute(_events.insert(), [shared | asdict(file) for file in files])

    def case(self, number: int) -> Case:
        if 0 < number < 2**63 and (found := self._read(_cases.c.id == number)):
            return found[0]
        raise NotFoundError(f"There is no case {number}.")

    def cases(self) -> list[Case]:
        """Newest first."""
        return self._read(sql.true())

    def _read(self, which: sql.ColumnElement[bool]) -> list[Case]:
        events: dict[int, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
        changes: dict[int, list[Change]] = defaultdict(list)
        with self._engine.connect() as connection:
            cases = connection.execute(_cases.select().where(which).order_by(_cases.c.id.desc())).all()
            for row in connection.execute(
                sql.select(_events).join(_cases).where(which).order_by(_events.c.id)
            ):
                events[row.case_id][row.sha256].append(row)
            for row in connection.execute(
                sql.select(_changes).join(_cases).where(which).order_by(_changes.c.id)
            ):
                changes[row.case_id].append(Change.model_validate(row, from_attributes=True))
        return [
            Case(
                id=row.id,
                title=row.title,
                bound=row.bound,
                auditor=row.auditor,
                opened=row.time,
                files=tuple(map(_file, events[row.id].values())),
                changes=tuple(changes[row.id]),
                closed=[each.kind for each in changes[row.id] if each.kind != "renamed"][-1:] == ["closed"],
            )
            for row in cases
        ]

    def measurements(self, sha256: str, basis: str) -> Measurements | None:
        with self._engine.connect() as connection:
            content = connection.scalar(
                sql.select(_measurements.c.content).filter_by(sha256=sha256, basis=basis)
            )
        return _MEASUREMENTS.validate_json(content) if content else None

    def save_measurements(self, measured: Measurements, basis: str) -> None:
        row = {"sha256": measured[0].sha256, "basis": basis, "content": _MEASUREMENTS.dump_json(measured)}
        with self._engine.begin() as connection:
            connection.execute(_measurements.insert().prefix_with("OR REPLACE"), row)

    def log(self, auditor: str | None, address: str, request: str, status: int, detail: str) -> None:
        row = {"auditor": auditor, "address": address, "request": request, "status": status, "detail": detail}
        with self._engine.begin() as connection:
            connection.execute(_log.insert(), row | {"time": _now()})

    def read_log(self, only: LogFilter) -> list[LogEntry]:
        """Newest first."""
        entry, query = _log.c, _log.select()
        if only.before:
            query = query.where(entry.id < only.before)
        if only.case:
            asked = (entry.request + "/").contains(f"/cases/{only.case}/")
            query = query.where(asked | entry.detail.startswith(f"case {only.case}: "))
        if only.text:
            fields = entry.auditor, entry.address, entry.detail
            query = query.where(sql.or_(*(each.icontains(only.text, autoescape=True) for each in fields)))
        if only.changes:
            query = query.where(entry.request.startswith("POST"))
        with self._engine.connect() as connection:
            rows = connection.execute(query.order_by(entry.id.desc()).limit(only.limit))
            return [LogEntry(**row._asdict(), action=in_words(row.request, row.status)) for row in rows]

    def sessions(self) -> dict[bytes, tuple[str, float]]:
        with self._engine.connect() as connection:
            return {row.digest: (row.auditor, row.expiry) for row in connection.execute(_sessions.select())}

    def save_sessions(self, sessions: Mapping[bytes, tuple[str, float]]) -> None:
        with self._engine.begin() as connection:
            connection.execute(_sessions.delete())
            for digest, session in sessions.items():
                connection.execute(_sessions.insert().values((digest, *session)))


def _configure(connection: Any, _: object) -> None:
    for pragma in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
        connection.execute(f"PRAGMA {pragma}")


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _file(rows: Sequence[Any]) -> CaseFile:
    return CaseFile(
        sha256=rows[0].sha256,
        name=rows[0].name,
        size=rows[0].size,
        withdrawn=rows[-1].kind == "withdrawn",
        events=tuple(Event.model_validate(row, from_attributes=True) for row in rows),
    )
