"""The service's own copies of one federation's hand-over.

A ledger is only replaced by one that extends it or records its loss, and a checkpoint only by newer ones.
Each copy is a folder. An old one stays if it holds a lost history, or if a bundle cites it, since an arbiter
needs the owner's copy with which that bundle was made.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from shutil import copyfile, rmtree
from tempfile import TemporaryDirectory

from fedcip_common.errors import InputError
from fedcip_common.files import move_durably, write_durably
from fedcip_common.kit.bookmarks import has_line, supersedes
from fedcip_common.kit.checkpoints import checkpoint_path
from fedcip_common.kit.kits import OwnerKit
from fedcip_common.ledger.file import HEAD_FILE, LEDGER_FILE, Ledger
from fedcip_common.ledger.history import KEPT
from fedcip_common.ledger.records import Checkpoint
from fedcip_tracer.evidence import Evidence, open_evidence
from fedcip_tracer.service.errors import ConflictError
from fedcip_tracer.suspect.limits import MIB, require

CITED_FILE = "cited"
CURRENT_FILE = "current"
"""It names the copy in use. Without it, that is the one with the most records."""
MAX_LEDGER_BYTES = 256 * MIB
MAX_CHECKPOINT_BYTES_PER_BLOCK = 2**20
MOST_READS = 10
"""A running server may delete its oldest checkpoint just as that is being copied."""

Tell = Callable[[Sequence[str]], None]


@dataclass(frozen=True)
class Held:
    kit: OwnerKit
    folder: Path
    evidence: Evidence


class OlderLedgerError(ConflictError):
    """The ledger held accounts for the one offered."""


def handover_files(folder: Path) -> dict[str, Path]:
    """By name, and never the server's secrets, which may lie beside them."""
    paths = [folder / HEAD_FILE, folder / LEDGER_FILE, *checkpoint_path(folder, 0).parent.glob("*.ckks")]
    return {path.name: path for path in paths if path.is_file()}


class Handovers:
    """Not safe to share between threads."""

    def __init__(
        self, kit: OwnerKit, folder: Path, incoming: Path, locate: Callable[[], Sequence[Path]], tell: Tell
    ) -> None:
        """`locate` finds the folders into which the server hands over, and `tell` hears what came."""
        self._tell = tell
        self.kit, self._folder, self._incoming, self._locate = kit, folder, incoming, locate
        self._seen: object = None
        self._held: Held | None = None
        self.problem: str | None = None
        folder.mkdir(0o700, exist_ok=True)
        current = folder / CURRENT_FILE
        if copies := [folder / current.read_text()] if current.exists() else sorted(folder.glob("[0-9]*")):
            self._held = Held(kit, copies[-1], open_evidence(kit.folder, copies[-1]))

    def newest(self) -> Held:
        """Brings in the hand-over folders if they have changed. What is wrong with one becomes `problem`."""
        for _ in range(MOST_READS):
            try:
                self._look()
            except InputError as error:
                self.problem = str(error)
            except OSError as error:
                self._seen, self.problem = None, str(error)
                if isinstance(error, FileNotFoundError):
                    continue
            break
        if self._held is None:
            raise InputError(self.problem)
        return self._held

    def _look(self) -> None:
        offers = [handover_files(place) for place in self._locate()]
        stats = (path.stat() for files in offers for path in files.values())
        if (seen := [(each.st_ino, each.st_size, each.st_ctime_ns) for each in stats]) != self._seen:
            self._seen, self.problem = seen, None
            for files in offers:
                self._offer(files)

    def _offer(self, files: Mapping[str, Path]) -> None:
        try:
            if news := self.bring_in(files):
                self._tell(news)
        except OlderLedgerError:
            pass
        except InputError as error:
            self.problem = str(error)

    def bring_in(self, files: Mapping[str, Path]) -> list[str]:
        """A checkpoint may go by its digest in hex. Returns what has changed, a sentence to each thing."""
        if LEDGER_FILE not in files:
            raise InputError(f"The hand-over has no file named {LEDGER_FILE}.")
        with TemporaryDirectory(dir=self._incoming) as aside:
            staging = Path(aside, "handover")
            checkpoint_path(staging, 0).parent.mkdir(parents=True)
            try:
                home = self._folder / self._stage(files, staging)
                if self._held and home == self._held.folder:
                    return []
                evidence = open_evidence(self.kit.folder, staging)
            except InputError as error:
                raise type(error)(str(error).replace(f"{staging}/", "")) from None
            if not home.exists():
                move_durably(staging, home)
        if self._held and not has_line(evidence.ledger, self._held.evidence.ledger.head):
            cite(self._held)
        write_durably(self._folder / CURRENT_FILE, home.name.encode())
        before, self._held = self._held, Held(self.kit, home, evidence)
        for old in self._folder.glob("[0-9]*"):
            if old != home and not (old / CITED_FILE).exists():
                rmtree(old)
        return list(_news(before.evidence if before else None, evidence))

    def _stage(self, files: Mapping[str, Path], staging: Path) -> str:
        """Gather the ledger and the checkpoints that an audit can use, and return the copy's name."""

        def take(target: Path, limit: int, digest: bytes = b"") -> None:
            if source := files.get(digest.hex()) or files.get(target.name):
                require(f"The size of {target.name} in bytes", source.stat().st_size, limit)
                copyfile(source, target)

        take(staging / HEAD_FILE, MIB)  # First, since a running server may be appending.
        take(staging / LEDGER_FILE, MAX_LEDGER_BYTES)
        ledger = self.kit.read_ledger(staging)
        self._require_newer(ledger)
        history, taken = ledger.history, list[int]()
        kept = history.kept(self.kit.terms.retained)
        older = history.checkpoints[: (history.final or history.head).number]
        for checkpoint in [*kept[::-1], *(each for each in older[::-1] if each not in kept)]:
            target = checkpoint_path(staging, checkpoint.number)
            if held := self._held_file(checkpoint):
                copyfile(held, target)
            elif checkpoint in kept:
                take(
                    target,
                    MIB + MAX_CHECKPOINT_BYTES_PER_BLOCK * len(self.kit.terms.layout.blocks),
                    checkpoint.digest,
                )
            taken += [checkpoint.number] * target.exists()
            if len(taken) == len(kept):
                break
        more = [f"and-{len(taken) - KEPT}"] if len(taken) > KEPT else []
        return "-".join(
            [f"{ledger.head.entries:07}", ledger.head.digest.hex()[:8], *map(str, taken[:KEPT]), *more]
        )

    def _held_file(self, checkpoint: Checkpoint) -> Path | None:
        if self._held is None or not (path := checkpoint_path(self._held.folder, checkpoint.number)).exists():
            return None
        return path if checkpoint in self._held.evidence.ledger.history.checkpoints else None

    def _require_newer(self, ledger: Ledger) -> None:
        held = self._held.evidence.ledger if self._held else ledger
        if supersedes(ledger, held, self.kit.terms):
            return
        if supersedes(held, ledger, self.kit.terms):
            raise OlderLedgerError(
                f"The ledger is older than the one held, which has {held.head.entries:,} records."
            )
        raise ConflictError(
            f"The ledger does not extend the one held: they differ from record {held.fork(ledger):,} on. The "
            "server has signed two histories, so keep both files, and have `fedcip proceed` record the gap."
        )


def _news(before: Evidence | None, now: Evidence) -> Iterator[str]:
    head, state = now.ledger.head, "closed" if now.ledger.history.closing else "still open"
    if before is None or before.ledger.head != head:
        former = f", up from {before.ledger.head.entries:,}" if before else ""
        yield f"The ledger has {head.entries:,} records{former}, and is {state}."
    if now.owners_copy is None or not now.copy_is_current:
        yield "Its last checkpoint is still missing. Bring that in too."
    else:
        yield "Its last checkpoint is held."


def cite(held: Held) -> None:
    """Keep this copy for good."""
    write_durably(held.folder / CITED_FILE, b"")
