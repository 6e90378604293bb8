"""The owner's signed orders. They reach the server as files in its kit, which it reads between rounds."""

import logging
import time
from pathlib import Path

from pydantic import TypeAdapter

from fedcip_common import signed
from fedcip_common.files import write_durably
from fedcip_common.records import Order


def write_order(folder: Path, owner_signing_key: bytes, order: Order) -> Path:
    path = folder / "orders" / f"{time.time_ns()}-{order.kind}.json"
    path.parent.mkdir(exist_ok=True)
    write_durably(path, signed.seal(owner_signing_key, "order", order) + b"\n")
    return path


def orders_stamp(folder: Path) -> list[tuple[str, int]]:
    """Changes when an order comes, and while one is being copied in."""
    return sorted((path.name, path.stat().st_size) for path in (folder / "orders").glob("*.json"))


def read_orders(folder: Path, owner_key: bytes) -> list[Order]:
    """All that the owner signed, oldest first."""
    orders: list[Order] = []
    for path in sorted((folder / "orders").glob("*.json")):
        try:
            orders.append(
                TypeAdapter(Order).validate_json(signed.unseal(owner_key, "order", path.read_bytes()))
            )
        except ValueError:
            logging.getLogger(__name__).warning(
                "Ignoring %s: it is no order of this federation's owner.", path
            )
    return orders
