"""The owner enrols and revokes members.

Each order is kept in the owner's kit before it goes anywhere, so no region is given twice, however late the
server obeys and however old the owner's hand-over is.
"""

import shutil
from collections.abc import Iterable
from pathlib import Path

from fedcip.provisioning import stored_config
from fedcip.provisioning.members import issue_client_kit, local_settings
from fedcip_common import signed
from fedcip_common.config import MAX_ADDITIONS, check_name
from fedcip_common.errors import InputError
from fedcip_common.files import flush_folder, locked, write_durably
from fedcip_common.history import History
from fedcip_common.kits import OwnerKit, ServerSecrets, open_kit
from fedcip_common.marks import regions
from fedcip_common.orders import read_orders, write_order
from fedcip_common.records import Enrolled, Order, Revoked
from fedcip_common.schedule import cohort_size
from fedcip_server.obedience import is_due


def with_membership_orders(history: History, orders: Iterable[Order]) -> History:
    """`history` as it will be once the server has obeyed. A revocation holds after the ledger has closed."""
    for order in orders:
        if isinstance(order, Revoked) or (isinstance(order, Enrolled) and is_due(order, history)):
            history.apply(order)
    return history


def enrol(owner: OwnerKit, handover: Path | None, name: str, out: Path) -> Path:
    """Write the new member's kit to `out`, and return the order that admits it."""
    with locked(owner.folder, f"Another command is changing the members in {owner.folder}."):
        history = _known_history(owner, handover)
        region = max(member.region for member in history.members.values()) + 1
        _check_newcomer(owner, history, name, region)
        if out.exists():
            raise InputError(f"{out} exists, and will not be overwritten. Choose another folder.")
        terms, staging = owner.terms, out.with_name(f".{out.name}.enrolling")
        positions = regions(owner.secrets.audit.region_key, terms.layout, terms.marks.bits, region + 1)[
            region
        ]
        settings = local_settings(stored_config(owner.folder), name)
        shutil.rmtree(staging, ignore_errors=True)
        order = _give(owner, handover, issue_client_kit(owner, staging, name, region, positions, settings))
        staging.rename(out)
        flush_folder(out.parent)
        return order


def revoke(owner: OwnerKit, handover: Path | None, name: str) -> tuple[Path, int]:
    """Returns the order, and how many members remain."""
    with locked(owner.folder, f"Another command is changing the members in {owner.folder}."):
        history = _known_history(owner, handover)
        if name not in history.members:
            raise InputError(f"{name!r} is no member of this federation. `fedcip status` lists them.")
        return _give(owner, handover, Revoked(client=name)), len(set(history.active) - {name})


def accept_order(server_kit: Path, order: Path) -> None:
    """Put an order that came from the owner's host where the server will obey it."""
    kit = open_kit(ServerSecrets, server_kit)
    try:
        signed.unseal(kit.terms.owner_key, "order", order.read_bytes())
    except ValueError as error:
        raise InputError(f"{order} is no order of this federation's owner: {error}.") from None
    _copy_order(order, server_kit)


def _copy_order(order: Path, folder: Path) -> Path:
    target = folder / "orders" / order.with_suffix(".json").name
    target.parent.mkdir(exist_ok=True)
    content = order.read_bytes()
    if not target.exists():
        write_durably(target, content)
    elif target.read_bytes() != content:
        raise InputError(f"{target} is another order of the same name. Rename {order}.")
    return target


def _known_history(owner: OwnerKit, handover: Path | None) -> History:
    history = owner.read_ledger(handover).history if handover else History()
    for region, name in enumerate(owner.terms.federation.clients):
        history.members.setdefault(name, Enrolled(client=name, region=region, key=b""))
    for folder in filter(None, (owner.folder, handover)):
        with_membership_orders(history, read_orders(folder, owner.terms.owner_key))
    return history


def _check_newcomer(owner: OwnerKit, history: History, name: str, region: int) -> None:
    try:
        check_name(name)
    except ValueError as error:
        raise InputError(str(error)) from None
    settings = owner.terms.federation
    if name.casefold() in map(str.casefold, history.members):
        raise InputError(f"{name!r} has been enrolled before. A name is never used twice.")
    if history.final:
        raise InputError("Training is over, so nobody can join.")
    if region >= owner.terms.marks.regions:
        raise InputError(
            f"The model has room for the marks of {region:,} members, and all of it is given out."
        )
    if cohort_size(settings.fraction, len(history.active) + 1) * settings.rounds > MAX_ADDITIONS:
        raise InputError(f"With one more member, the run would sum over {MAX_ADDITIONS:,} uploads.")


def _give(owner: OwnerKit, handover: Path | None, order: Order) -> Path:
    path = write_order(owner.folder, owner.secrets.signing_key, order)
    return _copy_order(path, handover) if handover else path
