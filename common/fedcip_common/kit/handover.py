"""What the server hands the owner for an audit: the ledger, the last checkpoints, orders and figures.

The rules:

1. Its checkpoints open for the owner alone, so it can travel by any way, as a folder or as one zip file.
2. It can be taken while the server runs, and its ledger can be read while it is brought up to date.
3. A ledger is only replaced by one that extends it, or that records its loss. The lost one is then kept too.
4. A checkpoint is only deleted once the newer ones are there.
"""

import os
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from fedcip_common.crypto import keys
from fedcip_common.errors import InputError, LedgerError
from fedcip_common.files import locked, move_durably, write_durably
from fedcip_common.kit.bookmarks import has_line, supersedes
from fedcip_common.kit.checkpoints import checkpoint_path, copy_for_owner, prune_checkpoints
from fedcip_common.kit.kits import SECRETS_FILE, TERMS_FILE, parse_terms
from fedcip_common.kit.progress import METRICS_FILE, STATUS_FILE
from fedcip_common.kit.terms import Terms
from fedcip_common.ledger.file import HEAD_FILE, LEDGER_FILE, Ledger, move_ledger, read_ledger
from fedcip_common.ledger.history import KEPT
from fedcip_common.ledger.orders import copy_order, order_files, read_order
from fedcip_common.ledger.records import Checkpoint

LOST = "lost"
"""The folder in a hand-over for the histories that restores have cut off."""
MAX_TEXT_BYTES = 2**29
"""What an archive may unpack to beyond twice its size. Ciphertext does not compress."""
_MEMBER = re.compile(
    r"(?:.*/)??((?:terms|status)\.json|(?:ledger|metrics)\.jsonl|ledger\.head"
    r"|checkpoints/\d{6}\.ckks|orders/\w[\w.-]{0,99}\.json)"
)


def find_handovers(federation: Path) -> list[Path]:
    """All that are at hand, with the server's own kit first. Raises InputError if there is none.

    `federation` is the folder that `fedcip init` made, the owner's kit, or a hand-over itself.
    """
    if federation.is_file() or (federation / LEDGER_FILE).exists():
        return [federation]
    is_kit = (federation / SECRETS_FILE).exists()
    root = federation.resolve().parent if is_kit else federation
    places = [root / "server", root / "handover", root / "owner" / "handover"]
    if is_kit and federation.resolve().name != "owner":
        places = [federation / "handover", root / "server"]
    if found := [place for place in places if (place / LEDGER_FILE).exists()]:
        return found
    raise InputError(f"There is no {LEDGER_FILE} in {' or '.join(map(str, places))}.")


def terms_in(folder: Path) -> Terms:
    """Of a server's kit or a hand-over."""
    return parse_terms(_terms_file(folder))


def ledger_in(folder: Path, terms_from: Path | None = None) -> Ledger:
    """The verified ledger of a server's kit or a hand-over."""
    terms = _terms_file(terms_from or folder)
    return read_ledger(folder, parse_terms(terms).server_key, keys.digest(terms))


def _terms_file(folder: Path) -> bytes:
    if not (folder / TERMS_FILE).exists():
        raise InputError(f"{folder} is neither a server's kit nor a hand-over: it has no {TERMS_FILE}.")
    return (folder / TERMS_FILE).read_bytes()


@contextmanager
def unpacked(handover: Path, label: str | None = None) -> Iterator[Path]:
    """A hand-over as a folder, whether it came as one or as an archive. Errors call it by `label`."""
    label = label or str(handover)
    if not handover.is_file():
        yield handover
        return
    with TemporaryDirectory(prefix="fedcip-handover-") as name:
        try:
            _unpack(handover, Path(name))
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
            raise InputError(f"{label} is damaged, or no hand-over: {error}.") from None
        try:
            yield Path(name)
        except InputError as error:
            raise type(error)(str(error).replace(name, label)) from None


def _unpack(path: Path, folder: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        matches = ((entry, _MEMBER.fullmatch(entry.filename)) for entry in archive.infolist())
        members = [(entry, match[1]) for entry, match in matches if match and f"{LOST}/" not in match[0]]
        if sum(entry.file_size for entry, _ in members) > 2 * path.stat().st_size + MAX_TEXT_BYTES:
            raise ValueError("it unpacks to far more than a hand-over of its size")
        if len({name for _, name in members}) < len(members):
            raise ValueError("it holds several")
        for entry, name in members:
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("it is compressed in an unusual way")
            (folder / name).parent.mkdir(exist_ok=True)
            with archive.open(entry) as source, (folder / name).open("wb") as target:
                shutil.copyfileobj(source, target)


def hand_over(source: Path, out: Path, kit: Path | None = None) -> Ledger:
    """Bring `out` up to date with `source`, which is the server's kit or a newer hand-over.

    An `out` whose name ends in .zip is one file. `kit` has the terms, for a source that is only a ledger and
    checkpoints.
    """
    with unpacked(source) as folder:
        if out.suffix.lower() == ".zip" and not out.is_dir():
            return _update_archive(folder, out)
        return _update_folder(folder, out, kit or folder)


def _update_archive(source: Path, out: Path) -> Ledger:
    with TemporaryDirectory(prefix=".packing-", dir=out.absolute().parent) as name, ExitStack() as stack:
        folder = stack.enter_context(unpacked(out)) if out.exists() else Path(name, "handover")
        if out.exists() and not (folder / LEDGER_FILE).exists():
            raise InputError(f"{out} is no hand-over, and will not be overwritten.")
        ledger = _update_folder(source, folder, source)
        if (folder / LOST).exists():
            raise InputError(
                f"{out} holds a history that the server has lost. Keep it, and choose another name."
            )
        with zipfile.ZipFile(archive := Path(name, "packed"), "w", strict_timestamps=False) as writer:
            for path in sorted(path for path in folder.rglob("*") if path.is_file()):
                method = zipfile.ZIP_STORED if path.suffix == ".ckks" else zipfile.ZIP_DEFLATED
                writer.write(path, path.relative_to(folder), method)
        move_durably(archive, out)
    return ledger


def _update_folder(source: Path, out: Path, terms_from: Path) -> Ledger:
    if (out / SECRETS_FILE).exists():
        raise InputError(f"{out} is a kit. Hand over to a folder of its own, such as {out / 'handover'}.")
    ledger_in(source, terms_from)
    terms = terms_in(terms_from)
    owner_key = terms.owner_key
    out.mkdir(0o700, parents=True, exist_ok=True)
    with (
        locked(out, f"Another hand-over to {out} is under way.", patience=60),
        TemporaryDirectory(prefix=".arriving-", dir=out) as name,
    ):
        arriving = Path(name)
        ledger = _take_ledger(source, arriving, out, terms_from)
        while not (is_whole := _copy_checkpoints(source, ledger, out, owner_key)):
            ledger, before = _take_ledger(source, arriving, out, terms_from), ledger
            if ledger.head == before.head:  # They were not pruned by a server that has moved on.
                break
        for checkpoint in ledger.history.checkpoints[-terms.retained : -KEPT]:
            with suppress(InputError):  # An audit can do without these.
                if not _holds(out, checkpoint, owner_key):
                    copy_for_owner(source, out, checkpoint, owner_key)
        for path in (terms_from / TERMS_FILE, source / METRICS_FILE, source / STATUS_FILE):
            if path.exists():
                write_durably(out / path.name, path.read_bytes())
        for order in order_files(source):
            with suppress(InputError):  # It is not the owner's, or not all there yet.
                read_order(order, owner_key)
                copy_order(order, out)
        move_ledger(arriving, out)
        if is_whole:
            prune_checkpoints(out, ledger.history, terms.retained)
        else:
            for checkpoint in ledger.history.checkpoints[: -terms.retained]:
                _holds(out, checkpoint, owner_key)
    return ledger


def _take_ledger(source: Path, arriving: Path, out: Path, terms_from: Path) -> Ledger:
    if (source / HEAD_FILE).exists():
        write_durably(arriving / HEAD_FILE, (source / HEAD_FILE).read_bytes())
    with (source / LEDGER_FILE).open("rb") as file:
        write_durably(arriving / LEDGER_FILE, file.read())
        os.fsync(file.fileno())  # A line that the server could still lose must not be handed over.
    ledger = ledger_in(arriving, terms_from)
    if (out / LEDGER_FILE).exists():
        held = ledger_in(out, terms_from)
        if not supersedes(ledger, held, terms_in(terms_from)):
            how = "diverges from" if held.fork(ledger) else "is shorter than"
            raise LedgerError(
                f"The ledger in {source} {how} the one in {out}, which is kept. If the server's kit was "
                "restored from a copy, hand over to another folder, and give that to the owner for "
                "`fedcip proceed --handover`."
            )
        if not has_line(ledger, held.head):
            _set_aside(out, held, ledger, terms_from)
    return ledger


def _set_aside(out: Path, held: Ledger, successor: Ledger, terms_from: Path) -> None:
    """Give a history that was cut off a hand-over of its own. Its ledger stays until the next is there."""
    _update_folder(out, out / LOST / f"{held.head.entries:07}-{held.head.digest.hex()[:8]}", terms_from)
    for checkpoint in held.history.kept(terms_in(terms_from).retained):
        if checkpoint not in successor.history.checkpoints:
            checkpoint_path(out, checkpoint.number).unlink(missing_ok=True)


def _copy_checkpoints(source: Path, ledger: Ledger, out: Path, owner_key: bytes) -> bool:
    """Whether `out` now has them all."""
    whole = True
    for checkpoint in ledger.history.kept(KEPT):
        try:
            if not _holds(out, checkpoint, owner_key):
                copy_for_owner(source, out, checkpoint, owner_key)
        except InputError:
            if checkpoint_path(source, checkpoint.number).exists():
                raise
            whole = False
    return whole


def _holds(out: Path, checkpoint: Checkpoint, owner_key: bytes) -> bool:
    """One that is not wrapped yet is wrapped in place."""
    try:
        copy_for_owner(out, out, checkpoint, owner_key)
    except InputError:
        return False
    return True
