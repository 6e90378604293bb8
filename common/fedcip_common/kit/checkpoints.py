"""The encrypted model on disk.

Every member's key opens a checkpoint, and it has no fingerprint. So one that leaves the server's kit is
*wrapped*: encrypted once more, to the owner alone.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from blake3 import blake3

from fedcip_common.ckks.ciphertext import Ciphertext, join, split
from fedcip_common.crypto import keys
from fedcip_common.errors import InputError
from fedcip_common.files import write_durably
from fedcip_common.ledger.history import History
from fedcip_common.ledger.records import Checkpoint

MAGIC = b"fedcip-checkpoint/1\n"
WRAPPED = b"fedcip-wrapped-checkpoint/1\n"


def checkpoint_path(folder: Path, number: int) -> Path:
    return folder / "checkpoints" / f"{number:06}.ckks"


def checkpoint_digest(model: Ciphertext) -> bytes:
    """What the ledger records."""
    return keys.digest(b"".join(map(keys.digest, model.blocks)))


def save_checkpoint(folder: Path, number: int, model: Ciphertext) -> None:
    _write(folder, number, [MAGIC, *model.parts])


def load_checkpoint(
    folder: Path, checkpoint: Checkpoint, owner_signing_key: bytes | None = None
) -> Ciphertext:
    """A hand-over's checkpoint takes the owner's key."""
    with _reading(folder, checkpoint) as content:
        return parse_checkpoint(content, checkpoint, owner_signing_key)


def parse_checkpoint(content: bytes, checkpoint: Checkpoint, owner_signing_key: bytes | None) -> Ciphertext:
    """Raises ValueError unless it is this checkpoint's file."""
    if not content.startswith(WRAPPED):
        return _parse(content, checkpoint)
    if owner_signing_key is None:
        raise ValueError("it is from a hand-over, which only the owner can open")
    parts = (keys.unwrap(owner_signing_key, bytes(part)) for part in split(_body(content, checkpoint)))
    return _verified(Ciphertext.from_parts(parts), checkpoint)


def wrapped_digest(path: Path) -> bytes | None:
    """Which checkpoint a hand-over's file says that it is."""
    with path.open("rb") as file:
        return file.read(32) if file.read(len(WRAPPED)) == WRAPPED else None


def copy_for_owner(source: Path, out: Path, checkpoint: Checkpoint, owner_key: bytes) -> None:
    """Put a checkpoint into `out`, in a form that only the owner can open. The folders may be one."""
    with _reading(source, checkpoint) as content:
        if content.startswith(WRAPPED):
            _body(content, checkpoint)
            pieces = [] if source == out else [content]
        else:
            body = join(keys.wrap(owner_key, part) for part in _parse(content, checkpoint).parts)
            pieces = [WRAPPED, checkpoint.digest, blake3(body).digest(), body]
    if pieces:
        _write(out, checkpoint.number, pieces)


def _write(folder: Path, number: int, pieces: Iterable[bytes]) -> None:
    path = checkpoint_path(folder, number)
    path.parent.mkdir(exist_ok=True)
    write_durably(path, pieces)


@contextmanager
def _reading(folder: Path, checkpoint: Checkpoint) -> Iterator[bytes]:
    path = checkpoint_path(folder, checkpoint.number)
    try:
        yield path.read_bytes()
    except (FileNotFoundError, ValueError) as error:
        cause = "it is missing" if isinstance(error, FileNotFoundError) else str(error)
        raise InputError(f"Cannot use the checkpoint {path}: {cause}. Restore it from a copy.") from error


def _parse(content: bytes, checkpoint: Checkpoint) -> Ciphertext:
    if not content.startswith(MAGIC):
        raise ValueError("it is no checkpoint, or one of a later release")
    return _verified(Ciphertext.of(split(memoryview(content)[len(MAGIC) :])), checkpoint)


def _verified(model: Ciphertext, checkpoint: Checkpoint) -> Ciphertext:
    if checkpoint_digest(model) != checkpoint.digest:
        raise ValueError("it is not the one that the ledger records")
    return model


def _body(content: bytes, checkpoint: Checkpoint) -> memoryview:
    """Of a wrapped checkpoint. Its two digests let anyone who passes it on notice damage."""
    rest = memoryview(content)[len(WRAPPED) :]
    if rest[:32] != checkpoint.digest:
        raise ValueError("it is not the one that the ledger records")
    if rest[32:64] != blake3(rest[64:]).digest():
        raise ValueError("it is damaged")
    return rest[64:]


def prune_checkpoints(folder: Path, history: History, retained: int) -> None:
    kept = {checkpoint_path(folder, each.number) for each in history.kept(retained)}
    for path in checkpoint_path(folder, 0).parent.glob("[0-9]*.ckks"):
        if path not in kept and path < checkpoint_path(folder, history.head.number):
            path.unlink(missing_ok=True)
