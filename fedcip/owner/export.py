"""Decrypts the owner's copy of the model."""

from pathlib import Path

import safetensors.torch
import torch

from fedcip.owner.view import View, opened
from fedcip_client.weights import save_model, whole_state
from fedcip_common.errors import InputError
from fedcip_common.files import refuse_existing
from fedcip_common.kit.kits import FIXED_FILE
from fedcip_common.watermark.stamp import between_steps
from fedcip_tracer.evidence import owners_copy


def whole_model(view: View) -> tuple[int, dict[str, torch.Tensor]]:
    """The number of the checkpoint, and its state dict."""
    ledger, places = view.newest()
    if not (copy := owners_copy(view.kit, ledger.history, *places)):
        raise InputError(f"{places[0]} holds no checkpoint that decrypts. Ask for a new hand-over.")
    fixed = safetensors.torch.load_file(view.kit.folder / FIXED_FILE)
    return copy[0].number, whole_state(view.kit.terms.layout, copy[1], fixed)


def export(federation: Path, handover: Path | None, out: Path) -> int:
    """Returns the number of the checkpoint that was written."""
    refuse_existing(out)
    with opened(federation, handover, exclusive=False) as view:
        number, state = whole_model(view)
    for name, value in state.items():
        if value.dtype == torch.float32:
            state[name] = torch.from_numpy(between_steps(value.numpy()))
    save_model(out, state, view.kit.terms)
    return number
