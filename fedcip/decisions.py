"""The owner's decisions about a run: to end it early, or to lift a halt."""

from pathlib import Path

from fedcip_common.errors import InputError
from fedcip_common.orders import write_order
from fedcip_common.records import Finishing, Proceeding
from fedcip_tracer.evidence import find_handover, open_owner_kit, owners_copy


def finish(federation: Path, handover: Path | None = None) -> Path:
    """Order the server to stop training and send the final copies. Returns the order's file."""
    kit, handover = open_owner_kit(federation), handover or find_handover(federation)
    history = kit.read_ledger(handover).history
    if history.closing or (history.final and not history.halted):
        raise InputError("Training is over already.")
    checkpoint = history.checkpoints[history.halted.checkpoint].parent if history.halted else None
    if not (checkpoint if history.halted else history.head.number):
        raise InputError("No round has given a sound model, so there is none to hand out.")
    return write_order(handover, kit.secrets.signing_key, Finishing(checkpoint=checkpoint))


def proceed(federation: Path, handover: Path | None = None) -> Path:
    """Lift a halt, if the checkpoint that a client reported does decrypt. Returns the order's file."""
    kit, handover = open_owner_kit(federation), handover or find_handover(federation)
    history = kit.read_ledger(handover).history
    if not history.halted:
        raise InputError("The run is not halted.")
    copy = owners_copy(kit, history, handover)
    if copy is None or copy[0].number != history.halted.checkpoint:
        suspects = next((each.uploads for each in history.rounds if each.checkpoint == history.head), {})
        raise InputError(
            f"Checkpoint {history.halted.checkpoint} does not decrypt here either, so the run cannot go on. "
            f"It sums the uploads of {', '.join(suspects)}. `fedcip finish` hands out the model from before."
        )
    return write_order(handover, kit.secrets.signing_key, Proceeding(halt=history.halts))
