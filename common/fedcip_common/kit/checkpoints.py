"""The encrypted model on disk.

Every member's key opens a checkpoint, and it has no fingerprint. So one that leaves the server's kit is
*wrapped*: encrypted once more, to the owner alone.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from blake3 import blake3

from fedcip_common.ckks.ciphertext import Blob, Ciphertext, framed, split
from fedcip_common.crypto import keys
from fedcip_common.errors import InputError
from fedcip_common.files import mapped, write_durably
from fedcip_common.ledger.history import History
from fedcip_common.ledger.records import Checkpoint

MAGIC, OLD_MAGIC = b"fedcip-checkpoint/2\n", b"fedcip-checkpoint/1\n"
WRAPPED, OLD_WRAPPED = b"fedcip-wrapped-checkpoint/2\n", b"fedcip-wrapped-checkpoint/1\n"
"""The versions differ only within a block, which shows its own."""
WRAPPED_BYTES = 2**22
"""So many are wrapped at a time."""


def checkpoint_path(folder: Path, number: int) -> Path:
    return folder / "checkpoints" / f"{number:06}.ckks"


def checkpoint_digest(model: Ciphertext) -> bytes:
    """What the ledger records."""
    return keys.digest(b"".join(map(keys.digest, model.blocks)))


def save_checkpoint(folder: Path, number: int, blocks: Iterable[Blob]) -> Ciphertext:
    _write(folder, number, chain([MAGIC], framed(blocks)))
    return Ciphertext(mapped(checkpoint_path(folder, number))[len(MAGIC) :])


def load_checkpoint(
    folder: Path, checkpoint: Checkpoint, owner_signing_key: bytes | None = None
) -> Ciphertext:
    """A hand-over's checkpoint takes the owner's key."""
    with _reading(folder, checkpoint) as content:
        return parse_checkpoint(content, checkpoint, owner_signing_key)


def parse_checkpoint(content: Blob, checkpoint: Checkpoint, owner_signing_key: bytes | None) -> Ciphertext:
    """Raises ValueError unless it is this checkpoint's file."""
    if not _is_wrapped(content):
        return _parse(content, checkpoint)
    if owner_signing_key is None:
        raise ValueError("it is from a hand-over, which only the owner can open")
    parts = (keys.unwrap(owner_signing_key, bytes(part)) for part in split(_body(content, checkpoint)))
    return _verified(Ciphertext(b"".join(parts)), checkpoint)


def wrapped_digest(path: Path) -> bytes | None:
    """Which checkpoint a hand-over's file says that it is."""
    with path.open("rb") as file:
        return file.read(32) if _is_wrapped(file.read(len(WRAPPED))) else None


def copy_for_owner(source: Path, out: Path, checkpoint: Checkpoint, owner_key: bytes) -> None:
    """Put a checkpoint into `out`, in a form that only the owner can open. The folders may be one."""
    with _reading(source, checkpoint) as content:
        if _is_wrapped(content):
            _body(content, checkpoint)
            pieces: list[Blob] = [] if source == out else [content]
        else:
            plain, digest = _parse(content, checkpoint).content, blake3()
            parts = (bytes(plain[at : at + WRAPPED_BYTES]) for at in range(0, len(plain), WRAPPED_BYTES))
            body = list(framed(keys.wrap(owner_key, part) for part in parts))
            for piece in body:
                digest.update(piece)
            pieces = [WRAPPED, checkpoint.digest, digest.digest(), *body]
    if pieces:
        _write(out, checkpoint.number, pieces)


def _write(folder: Path, number: int, pieces: Iterable[Blob]) -> None:
    path = checkpoint_path(folder, number)
    path.parent.mkdir(exist_ok=True)
    write_durably(path, pieces)


@contextmanager
def _reading(folder: Path, checkpoint: Checkpoint) -> Iterator[Blob]:
    path = checkpoint_path(folder, checkpoint.number)
    try:
        yield mapped(path)
    except (FileNotFoundError, ValueError) as error:
        cause = "it is missing" if isinstance(error, FileNotFoundError) else str(error)
        raise InputError(f"Cannot use the checkpoint {path}: {cause}. Restore it from a copy.") from error


def _is_wrapped(content: Blob) -> bool:
    return content[: len(WRAPPED)] in (WRAPPED, OLD_WRAPPED)


def _parse(content: Blob, checkpoint: Checkpoint) -> Ciphertext:
    if content[: len(MAGIC)] not in (MAGIC, OLD_MAGIC):
        raise ValueError("it is no checkpoint, or one of a later release")
    return _verified(Ciphertext(memoryview(content)[len(MAGIC) :]), checkpoint)


def _verified(model: Ciphertext, checkpoint: Checkpoint) -> Ciphertext:
    if checkpoint_digest(model) != checkpoint.digest:
        raise ValueError("it is not the one that the ledger records")
    return model


def _body(content: Blob, checkpoint: Checkpoint) -> memoryview:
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
