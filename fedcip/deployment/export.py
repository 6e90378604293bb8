"""Decrypts the owner's copy of the model into a file."""

from pathlib import Path

import safetensors.torch

from fedcip_client.state import save_model, whole_state
from fedcip_common.errors import InputError
from fedcip_common.kits import FIXED_FILE, OwnerKit
from fedcip_tracer.evidence import owners_copy


def export(owner: OwnerKit, handover: Path, out: Path) -> int:
    """Returns the number of the checkpoint that was written."""
    if out.exists():
        raise InputError(f"{out} exists, and will not be overwritten.")
    copy = owners_copy(owner, owner.read_ledger(handover).history, handover)
    if copy is None:
        raise InputError(f"{handover} holds no checkpoint that decrypts. Ask for a new hand-over.")
    checkpoint, weights = copy
    fixed = safetensors.torch.load_file(owner.folder / FIXED_FILE)
    save_model(out, whole_state(owner.terms.layout, weights, fixed), owner.terms)
    return checkpoint.number
