"""The owner enrols and revokes members, and replaces their kits.

The owner's kit remembers each order, so no region is given twice, however late the server obeys and however
old the owner's hand-over is. If that kit was restored from a copy, the hand-over remembers, and failing that
the server refuses the order.
"""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fedcip.owner.view import View, opened
from fedcip.provisioning import stored_config
from fedcip.provisioning.members import issue_client_kit, local_settings, settings_of
from fedcip_common.config.models import MAX_ADDITIONS, check_name
from fedcip_common.config.schedule import cohort_size
from fedcip_common.crypto import keys
from fedcip_common.errors import InputError
from fedcip_common.files import move_durably, refuse_existing
from fedcip_common.kit.kits import FINAL_FILE, ClientSecrets, OwnerKit, open_kit
from fedcip_common.kit.paths import PATHS_FILE, Paths
from fedcip_common.ledger.history import History
from fedcip_common.ledger.records import Delivery, Reissued, Revoked


def enrol(federation: Path, handover: Path | None, name: str, out: Path | None = None) -> tuple[Path, Path]:
    """Returns the new member's kit, and the order that admits it."""
    with opened(federation, handover) as view:
        owner, history = view.kit, view.known_history()
        region = max(member.region for member in history.members.values()) + 1
        _check_newcomer(owner, history, name, region)
        out = out or owner.folder.resolve().parent / "clients" / name
        positions = owner.terms.regions(owner.secrets.audit, region + 1)[region]
        settings = local_settings(stored_config(owner.folder), name)
        _keep_paths(owner)
        with _staged(out) as staging:
            return out, view.give(issue_client_kit(owner, staging, name, region, positions, settings))


def revoke(federation: Path, handover: Path | None, name: str) -> tuple[Path, int]:
    """Returns the order, and how many members remain."""
    with opened(federation, handover) as view:
        history = view.known_history()
        if name not in history.members:
            raise InputError(f"{name!r} is no member of this federation. `fedcip status` lists them.")
        return view.give(Revoked(client=name)), len(set(history.active) - {name})


def reissue(
    federation: Path, handover: Path | None, name: str, out: Path | None = None
) -> tuple[Path, Path | None]:
    """Returns the member's kit, and the order that admits it in place of the old one.

    If its present kit is at `out`, only its final copy is made again, and there is no order.
    """
    with opened(federation, handover) as view:
        owner, history = view.kit, view.known_history()
        if name not in history.active:
            raise InputError(
                f"{name!r} is no member of this federation, or is revoked. `fedcip status` lists them."
            )
        out, member = out or owner.folder.resolve().parent / "clients" / name, history.members[name]
        is_sent = (
            history.final
            and not (history.halted or history.paused)
            and Delivery(client=name, checkpoint=history.final.number, round=None, branch=history.branch)
            in history.deliveries
        )
        if is_sent and _is_kit_with(history.keys_of(name).key, out) and not (out / FINAL_FILE).exists():
            _write_final_copy(view, history, name, out)
            return out, None
        _keep_paths(owner)
        with _staged(out) as staging:
            positions = owner.terms.regions(owner.secrets.audit, member.region + 1)[member.region]
            settings = settings_of(stored_config(owner.folder), member)
            new = issue_client_kit(owner, staging, name, member.region, positions, settings)
            if is_sent:
                _write_final_copy(view, history, name, staging)
            # From the clock, so that it outranks any that a restored kit of the owner's has forgotten.
            number = max(
                int(time.time()), history.reissued[name].number + 1 if name in history.reissued else 0
            )
            return out, view.give(Reissued(client=name, number=number, key=new.key, node_key=new.node_key))


def _keep_paths(owner: OwnerKit) -> None:
    """Kits of version 1 had the owner's paths in them, so their folder lacks what a new kit reads."""
    root = owner.folder.resolve().parent
    if (root / "clients").exists() and not (root / PATHS_FILE).exists():
        Paths.of(owner.secrets.terms, stored_config(owner.folder).task).write(root)


@contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """A kit appears whole or not at all."""
    refuse_existing(out)
    staging = out.with_name(f".{out.name}.enrolling")
    shutil.rmtree(staging, ignore_errors=True)
    try:
        yield staging
        move_durably(staging, out)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _is_kit_with(key: bytes, folder: Path) -> bool:
    with suppress(InputError):
        return keys.public_key(open_kit(ClientSecrets, folder).secrets.signing_key) == key
    return False


def _write_final_copy(view: View, history: History, name: str, folder: Path) -> None:
    from fedcip.owner.export import write_final_copy  # Imports torch.

    write_final_copy(view, history, name, folder / FINAL_FILE)


def _check_newcomer(owner: OwnerKit, history: History, name: str, region: int) -> None:
    try:
        check_name(name)
    except ValueError as error:
        raise InputError(str(error)) from None
    settings = owner.terms.steering(history)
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
