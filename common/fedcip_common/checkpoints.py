"""The encrypted model on the server's disk."""

from itertools import chain
from pathlib import Path

from fedcip_common import keys
from fedcip_common.ciphertext import Ciphertext, split
from fedcip_common.errors import InputError
from fedcip_common.files import write_durably
from fedcip_common.records import Checkpoint

MAGIC = b"fedcip-checkpoint/1\n"
KEPT = 2
"""The newest may hold garbage that nobody has decrypted yet, so its parent stays too."""


def checkpoint_path(folder: Path, number: int) -> Path:
    return folder / "checkpoints" / f"{number:06}.ckks"


def checkpoint_digest(model: Ciphertext) -> bytes:
    """What the ledger records."""
    return keys.digest(b"".join(map(keys.digest, model.blocks)))


def save_checkpoint(folder: Path, number: int, model: Ciphertext) -> None:
    path = checkpoint_path(folder, number)
    path.parent.mkdir(exist_ok=True)
    write_durably(path, chain([MAGIC], model.parts))


def load_checkpoint(folder: Path, checkpoint: Checkpoint) -> Ciphertext:
    path = checkpoint_path(folder, checkpoint.number)
    try:
        content = path.read_bytes()
        if not content.startswith(MAGIC):
            raise ValueError("it is no checkpoint, or one of a later release")
        model = Ciphertext.of(split(memoryview(content)[len(MAGIC) :]))
        if checkpoint_digest(model) != checkpoint.digest:
            raise ValueError("it is not the one that the ledger records")
    except (FileNotFoundError, ValueError) as error:
        cause = "it is missing" if isinstance(error, FileNotFoundError) else error
        raise InputError(f"Cannot use the checkpoint {path}: {cause}. Restore it from a copy.") from error
    return model


def prune_checkpoints(folder: Path, newest: int) -> None:
    if newest >= KEPT:
        checkpoint_path(folder, newest - KEPT).unlink(missing_ok=True)
