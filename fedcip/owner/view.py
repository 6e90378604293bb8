"""The owner's kit with the hand-overs at hand: what an order is based on, and where it goes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from fedcip_common.errors import InputError
from fedcip_common.files import locked
from fedcip_common.kit.handover import find_handovers, unpacked
from fedcip_common.kit.kits import OwnerKit, open_owner_kit
from fedcip_common.ledger.file import Ledger
from fedcip_common.ledger.history import History
from fedcip_common.ledger.orders import copy_order, is_due, read_orders, with_membership_orders, write_order
from fedcip_common.ledger.records import Amended, Enrolled, Order
from fedcip_tracer.evidence import newest_ledger


@dataclass(frozen=True)
class View:
    kit: OwnerKit
    handovers: list[Path]
    """The one that was named, or else all that are at hand. There may be none."""
    mailboxes: list[Path]
    """Those of them from which the server may fetch an order."""

    def newest(self) -> tuple[Ledger, list[Path]]:
        return newest_ledger(self.kit, self.handovers or find_handovers(self.kit.folder))

    def known_history(self) -> History:
        """With the changes to members and settings that have been ordered. The server's orders count before
        the owner's own, which it may have refused."""
        history = self.newest()[0].history if self.handovers else History()
        for region, name in enumerate(self.kit.terms.federation.clients):
            history.members.setdefault(name, Enrolled(client=name, region=region, key=b""))
        for folder in (*self.handovers, self.kit.folder):
            orders = read_orders(folder, self.kit.terms.owner_key)
            with_membership_orders(history, orders)
            for order in orders:
                if isinstance(order, Amended) and not history.final and is_due(order, history):
                    history.apply(order)
        return history

    def give(self, order: Order) -> Path:
        """The owner's kit keeps it first, so that no restore of the server's loses it."""
        kept = write_order(self.kit.folder, self.kit.secrets.signing_key, order)
        return next(iter([copy_order(kept, folder) for folder in self.mailboxes]), kept)


def at_hand(kit: OwnerKit) -> list[Path]:
    with suppress(InputError):
        return find_handovers(kit.folder)
    return []


@contextmanager
def opened(federation: Path, handover: Path | None, exclusive: bool = True) -> Iterator[View]:
    kit = open_owner_kit(federation)
    with ExitStack() as stack:
        if exclusive:
            stack.enter_context(locked(kit.folder, f"Another command is giving an order from {kit.folder}."))
        handovers = [stack.enter_context(unpacked(handover))] if handover else at_hand(kit)
        yield View(kit, handovers, [] if handover and handover.is_file() else handovers)
