"""Cases, measurements and the log, in SQLite. A method that writes returns once its rows are on disk."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

import sqlalchemy as sql
from pydantic import TypeAdapter
from sqlalchemy import Column, Float, ForeignKey, Integer, LargeBinary, Table, Text

from fedcip_common.errors import InputError
from fedcip_tracer.case import Case, CaseFile, Event
from fedcip_tracer.measurement import Measurements
from fedcip_tracer.service.errors import NotFoundError
from fedcip_tracer.service.schemas import LogEntry, NewCase

VERSION = 1
"""Of the tables, kept as SQLite's `user_version`."""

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
            insert = _cases.insert().values(time=_now(), auditor=auditor, **new.model_dump())
            number: int = connection.execute(insert.returning(_cases.c.id)).scalar_one()
        return number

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
        with self._engine.connect() as connection:
            cases = connection.execute(_cases.select().where(which).order_by(_cases.c.id.desc())).all()
            for row in connection.execute(
                sql.select(_events).join(_cases).where(which).order_by(_events.c.id)
            ):
                events[row.case_id][row.sha256].append(row)
        return [
            Case(
                id=row.id,
                title=row.title,
                bound=row.bound,
                auditor=row.auditor,
                opened=row.time,
                files=tuple(map(_file, events[row.id].values())),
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

    def read_log(self, before: int | None, limit: int) -> list[LogEntry]:
        """Newest first."""
        query = _log.select().where(_log.c.id < before if before else sql.true())
        with self._engine.connect() as connection:
            rows = connection.execute(query.order_by(_log.c.id.desc()).limit(limit))
            return [LogEntry.model_validate(row, from_attributes=True) for row in rows]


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
