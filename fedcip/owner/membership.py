"""The owner enrols and revokes members.

The owner's kit remembers each order, so no region is given twice, however late the server obeys and however
old the owner's hand-over is. If that kit was restored from a copy, the hand-over remembers, and failing that
the server refuses the order.
"""

import shutil
from pathlib import Path

from fedcip.owner.view import View, opened
from fedcip.provisioning import stored_config
from fedcip.provisioning.members import issue_client_kit, local_settings
from fedcip_common.config.models import MAX_ADDITIONS, check_name
from fedcip_common.config.schedule import cohort_size
from fedcip_common.errors import InputError
from fedcip_common.files import move_durably, refuse_existing
from fedcip_common.kit.kits import OwnerKit
from fedcip_common.ledger.history import History
from fedcip_common.ledger.orders import read_orders, with_membership_orders
from fedcip_common.ledger.records import Enrolled, Revoked


def enrol(federation: Path, handover: Path | None, name: str, out: Path | None = None) -> tuple[Path, Path]:
    """Returns the new member's kit, and the order that admits it."""
    with opened(federation, handover) as view:
        owner, history = view.kit, _known_history(view)
        region = max(member.region for member in history.members.values()) + 1
        _check_newcomer(owner, history, name, region)
        out = out or owner.folder.resolve().parent / "clients" / name
        refuse_existing(out)
        staging = out.with_name(f".{out.name}.enrolling")
        positions = owner.terms.regions(owner.secrets.audit, region + 1)[region]
        settings = local_settings(stored_config(owner.folder), name)
        shutil.rmtree(staging, ignore_errors=True)
        order = view.give(issue_client_kit(owner, staging, name, region, positions, settings))
        move_durably(staging, out)
        return out, order


def revoke(federation: Path, handover: Path | None, name: str) -> tuple[Path, int]:
    """Returns the order, and how many members remain."""
    with opened(federation, handover) as view:
        history = _known_history(view)
        if name not in history.members:
            raise InputError(f"{name!r} is no member of this federation. `fedcip status` lists them.")
        return view.give(Revoked(client=name)), len(set(history.active) - {name})


def _known_history(view: View) -> History:
    """The server's orders count before the owner's own, which it may have refused."""
    owner = view.kit
    history = view.newest()[0].history if view.handovers else History()
    for region, name in enumerate(owner.terms.federation.clients):
        history.members.setdefault(name, Enrolled(client=name, region=region, key=b""))
    for folder in (*view.handovers, owner.folder):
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
