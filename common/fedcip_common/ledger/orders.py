"""The owner's signed orders. They reach the server as files in its kit, which it reads between rounds.

Orders stay where they are and are read again and again, so each must take effect once.
"""

import logging
import time
from collections.abc import Iterable
from pathlib import Path

from pydantic import TypeAdapter

from fedcip_common.crypto import signing
from fedcip_common.errors import InputError
from fedcip_common.files import write_durably
from fedcip_common.ledger.history import KEPT, History
from fedcip_common.ledger.records import (
    Amended,
    Enrolled,
    Finishing,
    Order,
    Proceeding,
    Reissued,
    Resuming,
    Revoked,
)


def is_due(order: Order, history: History, retained: int = KEPT) -> bool:
    """`retained` is how many of the newest checkpoints the server keeps."""
    if history.closing and not isinstance(order, Reissued):
        return False
    match order:
        case Enrolled():
            return order.client not in history.members and not clash(order, history)
        case Revoked():
            return order.client in history.active
        case Reissued():
            before = history.reissued.get(order.client)
            return order.client in history.active and order.number > (before.number if before else 0)
        case Amended():
            return order.number > (history.amendments[-1].number if history.amendments else 0)
        case Resuming():
            return order.branch >= history.next_branch
        case Proceeding():
            is_this_halt = (order.branch, order.halt) == (history.branch, history.halts)
            return bool(history.halted or history.paused) and is_this_halt
        case Finishing():
            return _may_finish(order, history, retained)


def _may_finish(order: Finishing, history: History, retained: int) -> bool:
    if history.restored or (order.checkpoint is not None and order.branch != history.branch):
        return False
    wanted = history.head.number if order.checkpoint is None else order.checkpoint
    if wanted not in (each.number for each in history.kept(retained)):
        return False
    if history.halted:
        return wanted < history.halted.checkpoint
    return order.halt == history.halts if history.paused else history.final is None


def clash(order: Order, history: History) -> str | None:
    """Why an enrolment can never be carried out."""
    if isinstance(order, Enrolled) and history.members.get(order.client) != order:
        for member in history.members.values():
            if member.region == order.region or member.client.casefold() == order.client.casefold():
                taken = "region" if member.region == order.region else "name"
                return (
                    f"{order.client} cannot be enrolled: its {taken} was given to {member.client} before. "
                    "The owner's kit must have been restored from a copy. Destroy the new kit, bring the "
                    "owner a current hand-over, and enrol again."
                )
    return None


def with_membership_orders(history: History, orders: Iterable[Order]) -> History:
    """`history` as it will be once the server has obeyed. A revocation holds after the ledger has closed."""
    for order in orders:
        if isinstance(order, Revoked) or (isinstance(order, Enrolled | Reissued) and is_due(order, history)):
            history.apply(order)
    return history


def write_order(folder: Path, owner_signing_key: bytes, order: Order) -> Path:
    path = folder / "orders" / f"{time.time_ns()}-{order.kind}.json"
    path.parent.mkdir(exist_ok=True)
    write_durably(path, signing.sign(owner_signing_key, "order", order) + b"\n")
    return path


def copy_order(order: Path, folder: Path) -> Path:
    target = folder / "orders" / order.with_suffix(".json").name
    target.parent.mkdir(exist_ok=True)
    content = order.read_bytes()
    if not target.exists():
        write_durably(target, content)
    elif target.read_bytes() != content:
        raise InputError(f"{target} is another order of the same name. Rename {order}.")
    return target


def order_files(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted((folder / "orders").glob("*.json"))


def orders_stamp(folder: Path) -> list[tuple[str, int]]:
    """Changes when an order comes, and while one is being copied in."""
    return [(path.name, path.stat().st_size) for path in order_files(folder)]


def read_order(path: Path, owner_key: bytes) -> Order:
    try:
        return TypeAdapter(Order).validate_json(signing.verify(owner_key, "order", path.read_bytes()))
    except ValueError as error:
        raise InputError(f"{path} is no order of this federation's owner: {error}.") from None


def read_orders(folder: Path, owner_key: bytes) -> list[Order]:
    """All that the owner signed, oldest first."""
    orders: list[Order] = []
    for path in order_files(folder):
        try:
            order = read_order(path, owner_key)
        except InputError as error:
            logging.getLogger(__name__).warning("Ignored: %s", error)
            continue
        orders += [*order.orders, order] if isinstance(order, Resuming) else [order]
    return orders
