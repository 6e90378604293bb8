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
from fedcip_common.ledger.orders import copy_order, write_order
from fedcip_common.ledger.records import Order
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
