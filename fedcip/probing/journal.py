"""Every probe and answer of one probing, on disk as soon as it exists, so that nothing is asked twice."""

import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Self

from fedcip.probing.inputs import Batch, packed, unpacked
from fedcip_common.crypto import keys
from fedcip_common.errors import InputError
from fedcip_common.files import locked
from fedcip_tracer.transcripts import Answer, Form

FORMAT = "fedcip-probe-journal/1"
JOURNAL_FILE = "journal.sqlite"
_TABLES = """
create table if not exists facts (name text primary key, value text not null);
create table if not exists probes (
    number integer primary key, digest blob unique not null, answer text, look integer, probe blob not null
);
"""


class Journal:
    """A probe is pending until it has an answer, and an answer is new until a look has scored it."""

    def __init__(self, database: sqlite3.Connection, form: Form) -> None:
        self._database, self.form = database, form

    @classmethod
    @contextmanager
    def opened(cls, folder: Path | None, form: Form, facts: Mapping[str, str]) -> Iterator[Self]:
        """With no folder, it is held in memory. `facts` must be those with which it was begun."""
        if folder is None:
            with closing(sqlite3.connect(":memory:")) as database:
                database.executescript(_TABLES)
                yield cls(database, form)
            return
        folder.mkdir(0o700, parents=True, exist_ok=True)
        path, facts = (
            folder / JOURNAL_FILE,
            {"format": FORMAT, **facts, "kind of sample": form.model_dump_json()},
        )
        with (
            locked(folder, f"Another probing is at work in {folder}."),
            closing(sqlite3.connect(path)) as database,
        ):
            try:
                with database:
                    database.executescript(_TABLES)
                    database.executemany("insert or ignore into facts values (?, ?)", facts.items())
            except sqlite3.DatabaseError as error:
                raise InputError(f"Cannot use {path}: {error}.") from None
            for name, value in database.execute("select name, value from facts"):
                if value != facts.get(name):
                    raise InputError(f"{folder} holds a probing with another {name}. Choose another folder.")
            yield cls(database, form)

    @property
    def answered(self) -> int:
        return int(self._database.execute("select count(answer) from probes").fetchone()[0])

    @property
    def looks(self) -> int:
        return int(self._database.execute("select coalesce(max(look), 0) from probes").fetchone()[0])

    def add(self, batch: Batch) -> int:
        """Returns how many were not there yet."""
        probes = [packed(batch[row : row + 1]) for row in range(len(batch))]
        with self._database:
            rows = ((keys.digest(probe), probe) for probe in probes)
            return self._database.executemany(
                "insert or ignore into probes (digest, probe) values (?, ?)", rows
            ).rowcount

    def pending(self, most: int) -> tuple[list[int], Batch]:
        query = "select number, probe from probes where answer is null order by number limit ?"
        rows = self._database.execute(query, [max(most, 0)]).fetchall()
        return [number for number, _ in rows], unpacked([probe for _, probe in rows], self.form)

    def answers(self) -> dict[int, Answer | None]:
        rows = self._database.execute("select number, answer from probes")
        return {number: answer and Answer.model_validate_json(answer) for number, answer in rows}

    def record(self, answers: Iterable[tuple[int, Answer]]) -> None:
        with self._database:
            rows = ((answer.model_dump_json(), number) for number, answer in answers)
            self._database.executemany(
                "update probes set answer = ? where number = ? and answer is null", rows
            )

    def close_look(self) -> None:
        """Whatever answers are new make up the next look."""
        with self._database:
            query = "update probes set look = ? where answer is not null and look is null"
            self._database.execute(query, [self.looks + 1])

    def look(self, number: int) -> tuple[Batch, list[Answer]]:
        query = "select probe, answer from probes where look = ? order by number"
        probes, answers = zip(*self._database.execute(query, [number]), strict=True)
        return unpacked(probes, self.form), list(map(Answer.model_validate_json, answers))
