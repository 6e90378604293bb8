"""How the server takes in orders, and notices a restore. `fedcip_common.kit.bookmarks` has the rules."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fedcip_common.ckks.public import plus
from fedcip_common.crypto import keys
from fedcip_common.errors import InputError, LedgerError
from fedcip_common.kit.bookmarks import Bookmark, bookmark_of, unaccounted
from fedcip_common.kit.checkpoints import checkpoint_digest, load_checkpoint, save_checkpoint
from fedcip_common.kit.kits import ServerKit
from fedcip_common.ledger import orders
from fedcip_common.ledger.file import LedgerWriter
from fedcip_common.ledger.history import History
from fedcip_common.ledger.orders import clash, is_due, read_order, read_orders, with_membership_orders
from fedcip_common.ledger.records import Gap, Resuming
from fedcip_common.watermark.fingerprints import Fingerprints, Pattern

NUDGE = 8
"""A gap's checkpoint differs from its parent by a training fingerprint over this."""

logger = logging.getLogger(__name__)


class RefusedOrderError(InputError):
    """The owner signed it, and it can never be carried out."""


def compare(writer: LedgerWriter, seen: Bookmark, witness: str) -> None:
    """Record a loss that the bookmark shows, and carry out again the orders that it remembers."""
    if writer.history.closing:
        return
    if restored := unaccounted(writer.ledger, seen, witness):
        writer.append([restored])
    for order in seen.orders:
        if is_due(order, writer.history):
            writer.append([order])


def compare_with_handovers(kit: ServerKit, handovers: Iterable[Path]) -> None:
    """Before a start, with the kit locked."""
    writer = LedgerWriter(kit.folder, kit.secrets.signing_key, kit.read_ledger(kit.folder))
    for folder in handovers:
        with suppress(LedgerError):  # There is none yet, or it says nothing of this kit.
            compare(writer, bookmark_of(kit.read_ledger(folder), kit.terms), "the owner's hand-over")


def accept_order(kit: ServerKit, path: Path) -> None:
    """Put an order that came from the owner's host where the server will obey it."""
    order = read_order(path, kit.terms.owner_key)
    history = kit.read_ledger(kit.folder).history
    if reason := clash(order, with_membership_orders(history, read_orders(kit.folder, kit.terms.owner_key))):
        raise RefusedOrderError(reason)
    orders.copy_order(path, kit.folder)


def fetch_orders(kit: ServerKit, folder: Path) -> None:
    """Accept those in a hand-over or the owner's kit that the server's kit lacks."""
    for path in orders.order_files(folder):
        try:
            if not (kit.folder / "orders" / path.name).exists():
                accept_order(kit, path)
        except RefusedOrderError as error:
            logger.warning("Refused %s. %s", path, error)
        except InputError:  # It is not the owner's, or not all there yet.
            continue


def gap(kit: ServerKit, history: History, order: Resuming) -> Gap:
    """The lost rounds were summed onto the newest checkpoint, so training goes on from another, close by."""
    checkpoint, parent = None, history.head
    if not (history.final or history.halted):
        noise = Fingerprints(keys.new_key(), kit.terms.layout).blocks(Pattern("", 0), parent.levels)
        blocks = plus(
            load_checkpoint(kit.folder, parent), ((number, each // NUDGE) for number, each in noise)
        )
        model = save_checkpoint(kit.folder, parent.number + 1, blocks)
        changes = {"number": parent.number + 1, "parent": parent.number, "digest": checkpoint_digest(model)}
        checkpoint = parent.model_copy(update=changes)
    return Gap(since=min(order.since, parent.number), branch=order.branch, checkpoint=checkpoint)
