"""What the server hands the owner for an audit: the ledger, the last checkpoints and the run's figures.

It holds no secret. It can be taken while the server runs, and only ever makes the owner's ledger longer.
"""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from fedcip.deployment.membership import accept_order
from fedcip_common import keys
from fedcip_common.checkpoints import KEPT, checkpoint_path, load_checkpoint, save_checkpoint
from fedcip_common.errors import InputError, LedgerError
from fedcip_common.files import flush_folder, locked, write_durably
from fedcip_common.kits import SECRETS_FILE, TERMS_FILE, parse_terms
from fedcip_common.ledger import HEAD_FILE, LEDGER_FILE, Ledger, read_ledger
from fedcip_common.orders import orders_stamp
from fedcip_common.progress import METRICS_FILE, STATUS_FILE

RETRY_SECONDS = 10


def ledger_in(folder: Path, terms_from: Path | None = None) -> Ledger:
    """The verified ledger of a server's kit or a hand-over."""
    path = (terms_from or folder) / TERMS_FILE
    if not path.exists():
        raise InputError(f"{path.parent} is neither a server's kit nor a hand-over: it has no {TERMS_FILE}.")
    terms = path.read_bytes()
    return read_ledger(folder, parse_terms(terms).server_key, keys.digest(terms))


def hand_over(source: Path, out: Path) -> Ledger:
    """Bring `out` up to date with `source`, which is the server's kit or a newer hand-over."""
    if (out / SECRETS_FILE).exists():
        raise InputError(f"{out} is a kit. Hand over to a folder of its own, such as {out / 'handover'}.")
    ledger_in(source)
    out.mkdir(0o700, parents=True, exist_ok=True)
    with (
        locked(out, f"Another hand-over to {out} is under way.", patience=60),
        tempfile.TemporaryDirectory(prefix=".arriving-", dir=out) as name,
    ):
        arriving = Path(name)
        ledger = _take_ledger(source, arriving, out)
        while not _copy_checkpoints(source, ledger, out):
            ledger, before = _take_ledger(source, arriving, out), ledger
            if ledger.head == before.head:  # They were not pruned by a server that has moved on.
                break
        for file in (TERMS_FILE, METRICS_FILE, STATUS_FILE):
            if (source / file).exists():
                write_durably(out / file, (source / file).read_bytes())
        for file in (LEDGER_FILE, HEAD_FILE):  # A reader takes the head first.
            if (arriving / file).exists():
                (arriving / file).replace(out / file)
        flush_folder(out)
        if checkpoint_path(out, ledger.history.head.number).exists():
            for checkpoint in ledger.history.checkpoints[:-KEPT]:
                checkpoint_path(out, checkpoint.number).unlink(missing_ok=True)
    return ledger


def _take_ledger(source: Path, arriving: Path, out: Path) -> Ledger:
    if (source / HEAD_FILE).exists():
        write_durably(arriving / HEAD_FILE, (source / HEAD_FILE).read_bytes())
    with (source / LEDGER_FILE).open("rb") as file:
        write_durably(arriving / LEDGER_FILE, file.read())
        os.fsync(file.fileno())  # A line that the server could still lose must not be handed over.
    ledger = ledger_in(arriving, source)
    if (out / LEDGER_FILE).exists():
        held = ledger_in(out, source)
        if (fork := held.fork(ledger)) or ledger.head.entries < held.head.entries:
            how = "diverges from" if fork else "is shorter than"
            raise LedgerError(
                f"The ledger in {source} {how} the one in {out}, which is kept. Was the server's kit "
                "restored from a copy? Hand over to another folder, and keep both."
            )
    return ledger


def _copy_checkpoints(source: Path, ledger: Ledger, out: Path) -> bool:
    """Whether `out` now has them all."""
    whole = True
    for checkpoint in ledger.history.checkpoints[-KEPT:]:
        try:
            load_checkpoint(out, checkpoint)
        except InputError:
            try:
                save_checkpoint(out, checkpoint.number, load_checkpoint(source, checkpoint))
            except InputError:
                if checkpoint_path(source, checkpoint.number).exists():
                    raise
                whole = False
    return whole


class Mirror:
    """Keeps a hand-over current while the server runs, and fetches the orders that the owner leaves in it."""

    def __init__(self, kit: Path, out: Path, say: Callable[[str], None]) -> None:
        self._kit, self._out, self._say = kit, out, say
        self._handed: object = None
        self._fetched: object = None
        self._problem, self._not_before = "", 0.0

    def update(self) -> None:
        """A failure here must not stop the run. It is tried again after a pause."""
        if time.monotonic() < self._not_before:
            return
        try:
            if self._fetched != (stamp := orders_stamp(self._out)):
                for order in (self._out / "orders").glob("*.json"):
                    with contextlib.suppress(InputError):  # It is not the owner's, or not all there yet.
                        accept_order(self._kit, order)
                self._fetched = stamp
            files = (self._kit / name for name in (HEAD_FILE, METRICS_FILE, STATUS_FILE))
            if self._handed != (times := [path.stat().st_mtime_ns for path in files if path.exists()]):
                hand_over(self._kit, self._out)
                self._handed, self._problem = times, ""
        except (InputError, OSError) as error:
            self._not_before = time.monotonic() + RETRY_SECONDS
            if self._problem != (problem := f"The hand-over in {self._out} is not current: {error}"):
                self._problem = problem
                self._say(problem)
