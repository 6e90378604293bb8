"""Decrypts the owner's copy of the model, and makes a member's from it."""

from pathlib import Path

import safetensors.torch
import torch

from fedcip.owner.view import View, opened
from fedcip.plaintext import Plaintext
from fedcip.provisioning import stored_config
from fedcip_client.weights import final_state, save_model, whole_state
from fedcip_common.ckks.ciphertext import Ciphertext
from fedcip_common.ckks.public import plus
from fedcip_common.ckks.secret import CkksKey
from fedcip_common.errors import InputError
from fedcip_common.files import refuse_existing
from fedcip_common.kit.checkpoints import checkpoint_path, load_checkpoint
from fedcip_common.kit.kits import FIXED_FILE
from fedcip_common.ledger.history import History
from fedcip_common.watermark.fingerprints import Fingerprints, Pattern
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
    save_model(out, state, view.kit)
    return number


def write_final_copy(view: View, history: History, member: str, path: Path) -> None:
    """The one that this member was sent, made anew."""
    kit, terms, final = view.kit, view.kit.terms, history.final or history.head
    if not (
        place := next(
            (each for each in view.newest()[1] if checkpoint_path(each, final.number).exists()), None
        )
    ):
        raise InputError("The hand-over lacks the final checkpoint. Ask the server for a whole one.")
    sent = load_checkpoint(place, final, kit.secrets.signing_key)
    if terms.watermark.fingerprint:
        fingerprints = Fingerprints(kit.secrets.audit.fingerprint_key, terms.layout)
        pattern = fingerprints.blocks(Pattern(member, None, history.branch), final.levels)
        sent = Ciphertext.of(plus(sent, pattern))
    weights = CkksKey(kit.secrets.ckks_key).weights(sent, terms.layout)
    model = Plaintext(kit, history, stored_config(kit.folder), "cpu").loaded(weights)
    save_model(path, final_state(model, terms, weights), kit)
