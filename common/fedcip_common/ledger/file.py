"""The ledger: one signed line for each record, and each line holds the digest of the one before.

A chain cannot show that its end is missing, so a second signed file, the head, says how long it is. Lines
are durable before the head counts them, and the server acts on them only after that.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from pydantic import Field

from fedcip_common.crypto import keys, signing
from fedcip_common.errors import LedgerError
from fedcip_common.files import move_durably, write_durably
from fedcip_common.ledger.history import History
from fedcip_common.ledger.records import AFTER_CLOSING, Opening, Record
from fedcip_common.schema import Schema

LEDGER_FILE = "ledger.jsonl"
HEAD_FILE = "ledger.head"
NEXT_HEAD_FILE = "ledger.head.next"
"""The head of a ledger that is taking the place of another. Two files cannot be replaced at once."""
ORIGIN = bytes(32)


class Entry(Schema):
    previous: bytes
    time: datetime
    record: Record


class Head(Schema):
    entries: int = Field(ge=1)
    digest: bytes


@dataclass
class Ledger:
    """A ledger that has been verified."""

    opening: Opening
    history: History
    digests: list[bytes]
    """Of each line."""
    whole_bytes: int = 0
    """Where a line that a crash left half written would start."""

    @property
    def head(self) -> Head:
        return Head(entries=len(self.digests), digest=self.digests[-1])

    def fork(self, other: Ledger) -> int | None:
        """The first line in which two ledgers differ. None if one of them extends the other."""
        pairs = enumerate(zip(self.digests, other.digests, strict=False), 1)
        return next((number for number, (ours, theirs) in pairs if ours != theirs), None)


def read_ledger(folder: Path, server_key: bytes, terms_digest: bytes) -> Ledger:
    path = folder / LEDGER_FILE
    head = _read_head(folder / HEAD_FILE, server_key)  # First, since a running server may be appending.
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        raise LedgerError(f"There is no ledger at {path}.") from None

    lines = [line.strip() for line in content.splitlines() if line.strip()]
    if head and len(lines) > head.entries and not content.endswith(b"\n"):
        content = content[: content.rfind(b"\n") + 1]
        lines.pop()
    history, digests = History(), [ORIGIN]
    records = []
    for number, line in enumerate(lines, 1):
        try:
            entry = Entry.model_validate_json(signing.unverified_body(line))
        except ValueError:
            raise LedgerError(
                f"The ledger {path} is edited, cut short or from a later release: line {number} is no record."
            ) from None
        if entry.previous != digests[-1]:
            raise LedgerError(f"The ledger {path} was edited: line {number} does not follow the one before.")
        digests.append(keys.digest(line))
        records.append(entry.record)

    opening = records[0] if records else None
    if not isinstance(opening, Opening):
        raise LedgerError(f"The ledger {path} is cut short: it has no opening record.")
    if opening.terms != terms_digest:
        raise LedgerError(f"The ledger {path} is another federation's, or this kit's terms were edited.")
    try:
        signing.verify(server_key, "ledger", lines[-1])  # Through the chain, this vouches for every line.
    except ValueError:
        raise LedgerError(f"The ledger {path} was edited: its last line has a wrong signature.") from None
    try:
        for record in records:
            history.apply(record)
    except IndexError:
        raise LedgerError(f"The ledger {path} finishes on a checkpoint that it does not record.") from None
    if not (head and head.digest in digests):  # The ledger may just have taken another's place.
        newer = (_read_head(folder / name, server_key) for name in (NEXT_HEAD_FILE, HEAD_FILE))
        head = next((each for each in newer if each and each.digest in digests), head)
    if head is None and not history.closing:
        raise LedgerError(f"The ledger {path} may be cut short: it has no closing record and no {HEAD_FILE}.")
    if head and len(lines) < head.entries:
        raise LedgerError(f"The ledger {path} is cut short: it has {len(lines)} of {head.entries} lines.")
    if head and digests[head.entries] != head.digest:
        raise LedgerError(f"The ledger {path} is not the one that its {HEAD_FILE} describes.")
    return Ledger(opening, history, digests[1:], len(content))


def move_ledger(source: Path, out: Path) -> None:
    """Whoever reads `out` meanwhile, or after a crash, finds the ledger that was there or this one."""
    has_head = (source / HEAD_FILE).exists()
    if has_head:
        move_durably(source / HEAD_FILE, out / NEXT_HEAD_FILE)
    move_durably(source / LEDGER_FILE, out / LEDGER_FILE)
    if has_head:
        move_durably(out / NEXT_HEAD_FILE, out / HEAD_FILE)
    else:
        (out / HEAD_FILE).unlink(missing_ok=True)


def terms_of_ledger(path: Path) -> bytes | None:
    """The digest of the terms that a ledger claims, unverified. It tells whose the ledger should be."""
    try:
        with path.open("rb") as file:
            record = Entry.model_validate_json(signing.unverified_body(file.readline(2**24))).record
    except OSError, ValueError:
        return None
    return record.terms if isinstance(record, Opening) else None


def _read_head(path: Path, server_key: bytes) -> Head | None:
    try:
        return Head.model_validate_json(signing.verify(server_key, "ledger-head", path.read_bytes()))
    except FileNotFoundError:
        return None
    except ValueError:
        raise LedgerError(f"The ledger's head {path} was edited, or is another federation's.") from None


class LedgerWriter:
    """Appends to a ledger. After an error, read the ledger again: the records may or may not be in it."""

    def __init__(self, folder: Path, signing_key: bytes, ledger: Ledger) -> None:
        self._folder, self._signing_key, self.ledger = folder, signing_key, ledger
        self.history = ledger.history

    def append(self, records: Sequence[Record]) -> None:
        """When this returns, the records are on disk."""
        if not records:
            return
        if self.history.closing and not all(isinstance(each, AFTER_CLOSING) for each in records):
            raise RuntimeError("The ledger is closed.")
        ledger, now = self.ledger, datetime.now(UTC).replace(microsecond=0)
        with os.fdopen(os.open(self._folder / LEDGER_FILE, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            file.truncate(ledger.whole_bytes)
            file.seek(max(ledger.whole_bytes - 1, 0))
            if file.read(1) not in (b"", b"\n"):
                file.write(b"\n")
            for record in records:
                entry = Entry(previous=(ledger.digests or [ORIGIN])[-1], time=now, record=record)
                line = signing.sign(self._signing_key, "ledger", entry)
                file.write(line + b"\n")
                ledger.digests.append(keys.digest(line))
                self.history.apply(record)
            file.flush()
            os.fsync(file.fileno())
            ledger.whole_bytes = file.tell()
        head = signing.sign(self._signing_key, "ledger-head", ledger.head)
        write_durably(self._folder / HEAD_FILE, head + b"\n")


def open_ledger(folder: Path, signing_key: bytes, opening: Opening, records: Sequence[Record]) -> None:
    """Start a ledger in a folder that has none."""
    (folder / LEDGER_FILE).touch(0o600, exist_ok=False)
    LedgerWriter(folder, signing_key, Ledger(opening, History(), [])).append([opening, *records])
