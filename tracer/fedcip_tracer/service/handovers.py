"""The service's own copies of the server's hand-over. A ledger is only ever replaced by one that extends it.

Each copy is a folder named for its numbers of records and checkpoints. An old one stays if a bundle cites it,
since an arbiter needs the owner's copy with which that bundle was made.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from shutil import copyfile, rmtree
from tempfile import TemporaryDirectory

from fedcip_common.checkpoints import KEPT, checkpoint_path
from fedcip_common.errors import InputError
from fedcip_common.files import flush_folder, write_durably
from fedcip_common.kits import OwnerKit
from fedcip_common.ledger import HEAD_FILE, LEDGER_FILE, Ledger
from fedcip_tracer.evidence import Evidence, open_evidence
from fedcip_tracer.service.errors import ConflictError
from fedcip_tracer.suspect.limits import MIB, require

CITED_FILE = "cited"
MAX_LEDGER_BYTES = 256 * MIB
MAX_CHECKPOINT_BYTES_PER_BLOCK = 2**20

Place = Callable[[Path, Path], object]
"""Copies or moves a file."""


@dataclass(frozen=True)
class Held:
    folder: Path
    evidence: Evidence


class OlderLedgerError(ConflictError):
    """The ledger held extends the one offered."""


def handover_files(folder: Path) -> dict[str, Path]:
    """By name, and never the server's secrets, which may lie beside them."""
    paths = [folder / HEAD_FILE, folder / LEDGER_FILE, *checkpoint_path(folder, 0).parent.glob("*.ckks")]
    return {path.name: path for path in paths if path.is_file()}


class Handovers:
    """Not safe to share between threads."""

    def __init__(self, kit: OwnerKit, folder: Path, incoming: Path, locate: Callable[[], Path]) -> None:
        """`locate` finds the folder into which the server hands over."""
        self._kit, self._folder, self._incoming, self._locate = kit, folder, incoming, locate
        self._seen: object = None
        self._held: Held | None = None
        self.problem: str | None = None
        folder.mkdir(0o700, exist_ok=True)
        if copies := sorted(folder.glob("[0-9]*")):
            self._held = Held(copies[-1], open_evidence(kit.folder, copies[-1]))

    def newest(self) -> Held:
        """Brings in the hand-over folder if it has changed. What is wrong with it becomes `problem`."""
        try:
            files = handover_files(self._locate())
            seen = [(each.st_ino, each.st_size, each.st_ctime_ns) for each in map(os.stat, files.values())]
            if seen != self._seen:
                self._seen, self.problem = seen, None
                self.bring_in(files, copyfile)
        except OlderLedgerError:
            pass
        except InputError as error:
            self.problem = str(error)
        except OSError as error:
            self._seen, self.problem = None, str(error)
        if self._held is None:
            raise InputError(self.problem)
        return self._held

    def cite(self) -> Held:
        held = self.newest()
        write_durably(held.folder / CITED_FILE, b"")
        return held

    def bring_in(self, files: Mapping[str, Path], place: Place) -> None:
        if LEDGER_FILE not in files:
            raise InputError(f"The hand-over has no file named {LEDGER_FILE}.")
        with TemporaryDirectory(dir=self._incoming) as aside:
            staging = Path(aside, "handover")
            checkpoint_path(staging, 0).parent.mkdir(parents=True)
            try:
                name = self._stage(files, place, staging)
                if self._held and name == self._held.folder.name:
                    return
                evidence = open_evidence(self._kit.folder, staging)
            except InputError as error:
                raise type(error)(str(error).replace(f"{staging}/", "")) from None
            for path in (*staging.rglob("*"), staging):
                flush_folder(path)
            self._held = Held(staging.rename(self._folder / name), evidence)
        flush_folder(self._folder)
        for old in self._folder.glob("[0-9]*"):
            if old.name != name and not (old / CITED_FILE).exists():
                rmtree(old)

    def _stage(self, files: Mapping[str, Path], place: Place, staging: Path) -> str:
        """Gather the ledger and the checkpoints that an audit can use, and return the copy's name."""

        def take(target: Path, limit: int) -> None:
            if source := files.get(target.name):
                require(f"The size of {target.name} in bytes", source.stat().st_size, limit)
                place(source, target)

        take(staging / HEAD_FILE, MIB)  # First, since a running server may be appending.
        take(staging / LEDGER_FILE, MAX_LEDGER_BYTES)
        ledger = self._kit.read_ledger(staging)
        self._require_extension(ledger)
        last = (ledger.history.final or ledger.history.head).number
        for number in range(max(0, last - KEPT + 1), last + 1):
            target = checkpoint_path(staging, number)
            if self._held and (held := checkpoint_path(self._held.folder, number)).exists():
                copyfile(held, target)
            else:
                take(target, MIB + MAX_CHECKPOINT_BYTES_PER_BLOCK * self._kit.terms.layout.blocks)
        return f"{ledger.head.entries:07}-{len(list(staging.rglob('*.ckks')))}"

    def _require_extension(self, ledger: Ledger) -> None:
        held = self._held.evidence.ledger if self._held else ledger
        if number := held.fork(ledger):
            raise ConflictError(
                f"The ledger does not extend the one held: they differ from record {number:,} on. The "
                "server has signed two histories, so keep both files."
            )
        if (offered := ledger.head.entries) < held.head.entries:
            raise OlderLedgerError(
                f"The ledger is older than the one held: it has {offered:,} of {held.head.entries:,} records."
            )
