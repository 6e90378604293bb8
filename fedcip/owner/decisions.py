"""The owner's decisions about a run: to end it, or to go on after a halt, a pause or a restore."""

from pathlib import Path

from fedcip.owner.view import View, at_hand, opened
from fedcip_common.errors import InputError
from fedcip_common.kit.bookmarks import bookmark_of, unaccounted
from fedcip_common.kit.handover import LOST
from fedcip_common.kit.kits import SECRETS_FILE
from fedcip_common.ledger.orders import read_orders
from fedcip_common.ledger.records import Amended, Enrolled, Finishing, Proceeding, Reissued, Resuming, Revoked
from fedcip_tracer.evidence import owners_copy


def finish(federation: Path, handover: Path | None = None, round_number: int | None = None) -> Path:
    """Order the server to stop training and send the final copies. Returns the order's file."""
    with opened(federation, handover) as view:
        history = view.newest()[0].history
        if history.closing or (history.final and not (history.halted or history.paused)):
            raise InputError("Training is over already.")
        if history.restored:
            raise InputError("The server's kit was restored from a copy. Give `fedcip proceed` first.")
        newest = history.halted.checkpoint - 1 if history.halted else history.head.number
        kept = (each.number for each in history.kept(view.kit.terms.retained) if each.number <= newest)
        if not (choices := {history.round_of[each]: each for each in kept if history.round_of[each]}):
            raise InputError("No round has given a sound model, so there is none to hand out.")
        if round_number is not None and round_number not in choices:
            raise InputError(
                f"There is no sound model of round {round_number}. The server keeps those of rounds "
                f"{', '.join(map(str, choices))}."
            )
        usual = newest if history.halted else history.best if history.paused else None
        checkpoint = usual if round_number is None else choices[round_number]
        return view.give(Finishing(checkpoint=checkpoint, branch=history.branch, halt=history.halts))


def proceed(federation: Path, handover: Path | None = None) -> Path:
    """Let a run go on that has stopped for the owner. Returns the order's file."""
    with opened(federation, handover) as view:
        return view.give(_after_restore(view) or _after_halt(view))


def _after_restore(view: View) -> Resuming | None:
    """The order, if the server has noticed a restore, or if the owner holds records that it lacks."""
    kit = view.kit
    if not view.handovers:
        return None
    lost = [path for place in at_hand(kit) for path in (place / LOST).glob("*/")]
    ledgers = {place: kit.read_ledger(place) for place in (*view.handovers, *at_hand(kit), *lost)}
    # The server's present ledger is the one in its kit, or else one that has noticed the restore.
    place = max(
        view.handovers,
        key=lambda each: ((each / SECRETS_FILE).exists(), bool(ledgers[each].history.restored)),
    )
    ledger, seen = ledgers[place], [bookmark_of(each, kit.terms) for each in ledgers.values()]
    losses = [
        loss for loss in (ledger.history.restored, *(unaccounted(ledger, each, "") for each in seen)) if loss
    ]
    if not losses:
        return None
    if ledger.history.closing:
        raise InputError(f"The ledger in {place} is closed, so it can record no gap. Keep both hand-overs.")
    given = read_orders(kit.folder, kit.terms.owner_key)
    amended = (order for each in ledgers.values() for order in each.history.amendments)
    orders = dict.fromkeys([*(order for each in seen for order in each.orders), *amended, *given])
    used = [
        each.branch
        for each in (*losses, *given)
        if not isinstance(each, Enrolled | Revoked | Reissued | Amended)
    ]
    return Resuming(
        since=min(loss.since for loss in losses),
        branch=max(ledger.history.next_branch, max(used) + 1),
        orders=(
            *(order for order in orders if isinstance(order, Enrolled)),
            *sorted(
                (order for order in orders if isinstance(order, Reissued | Amended)),
                key=lambda each: each.number,
            ),
            *(order for order in orders if isinstance(order, Revoked)),
        ),
    )


def _after_halt(view: View) -> Proceeding:
    """The order, if the checkpoint that a client reported does decrypt."""
    ledger, places = view.newest()
    history = ledger.history
    if history.paused:
        return Proceeding(halt=history.halts, branch=history.branch)
    if not history.halted:
        raise InputError(
            "The run is neither halted nor paused, and shows no sign of a restore. Is the hand-over current?"
        )
    copy = owners_copy(view.kit, history, *places)
    if copy is None or copy[0].number != history.halted.checkpoint:
        suspects = next((each.uploads for each in history.rounds if each.checkpoint == history.head), {})
        raise InputError(
            f"Checkpoint {history.halted.checkpoint} does not decrypt here either, so the run cannot go on. "
            f"It sums the uploads of {', '.join(suspects)}. `fedcip finish` hands out the model from before."
        )
    return Proceeding(halt=history.halts, branch=history.branch)
