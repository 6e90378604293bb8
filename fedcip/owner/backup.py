"""Copies all that an audit needs: the owner's kit, the newest hand-over, and the same of each relative.

A backup is an owner's kit like any other. It is only ever added to, so it can be made again and again.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from fedcip.provisioning import CONFIG_FILE
from fedcip_common.errors import InputError, LedgerError
from fedcip_common.files import write_durably
from fedcip_common.kit import kits
from fedcip_common.kit.code import CODE_FOLDER
from fedcip_common.kit.credentials import CONTACT_FILE
from fedcip_common.kit.handover import LOST, find_handovers, hand_over, unpacked
from fedcip_common.kit.kits import OwnerKit, open_owner_kit
from fedcip_common.kit.preparation import PREPARATION_FILE
from fedcip_common.kit.relatives import RELATIVES, find_family, name_of
from fedcip_common.ledger.file import LEDGER_FILE
from fedcip_tracer.evidence import Scope, assign_handovers, newest_ledger, open_scope

FILES = (
    kits.TERMS_FILE,
    kits.INITIAL_FILE,
    kits.FIXED_FILE,
    kits.KNOWN_ANSWER_FILE,
    CONFIG_FILE,
    CONTACT_FILE,
    PREPARATION_FILE,
    kits.SECRETS_FILE,
)
"""A folder with the last is a kit."""


def back_up(federations: Sequence[Path], handovers: Sequence[Path], out: Path) -> Scope:
    """Returns what an audit finds in the backup. Raises InputError, after copying, if that is not all."""
    family = find_family(federations)
    _require_own(family.kits[0], out)
    with ExitStack() as stack:
        given = assign_handovers(family.kits, [stack.enter_context(unpacked(each)) for each in handovers])
        for number, (kit, places) in enumerate(zip(family.kits, given, strict=True)):
            home = _home_of(kit, out) if number else out
            _copy(kit, newest_ledger(kit, places or find_handovers(kit.folder))[1], home)
    scope = open_scope([out, *(out / RELATIVES).glob("*/")])
    if scope.missing:
        raise InputError(f"The backup in {out} is not whole. {scope.missing[0].advice}")
    for evidence in scope.federations:
        if evidence.owners_copy is None or not evidence.copy_is_current:
            raise InputError(
                f"The backup in {out} is not whole: the hand-over{evidence.name and f' of {evidence.name}'} "
                "lacks the last checkpoint. Ask the server for a whole one, and back up again."
            )
    return scope


def _require_own(kit: OwnerKit, out: Path) -> None:
    if out.resolve().is_relative_to(kit.folder.resolve()):
        raise InputError(f"{out} lies in the kit itself. Choose a folder on another disk.")
    terms, is_empty = out / kits.TERMS_FILE, not (out.exists() and any(out.iterdir()))
    is_own = terms.exists() and terms.read_bytes() == (kit.folder / kits.TERMS_FILE).read_bytes()
    if not (is_empty or (is_own and not (out / LEDGER_FILE).exists())):
        raise InputError(
            f"{out} holds something else than a backup of this federation. Choose another folder."
        )
    if (out / kits.SECRETS_FILE).exists():
        open_owner_kit(out)


def _home_of(kit: OwnerKit, out: Path) -> Path:
    ending = f"-{kit.secrets.commitment.hex()[:8]}"
    return next(
        (out / RELATIVES).glob(f"*{ending}/"), out / RELATIVES / (name_of(kit).removesuffix(ending) + ending)
    )


def _copy(kit: OwnerKit, handovers: Sequence[Path], home: Path) -> None:
    """`handovers` lie on one history, and the first has the most of it."""
    paths = [*kit.folder.glob("orders/*.json"), *kit.folder.glob(f"{RELATIVES}/*.json")]
    paths += [kit.folder / CODE_FOLDER / name for name in kit.terms.code]
    for path in (*(kit.folder / name for name in FILES), *paths):
        if path.exists():
            target = home / path.relative_to(kit.folder)
            target.parent.mkdir(0o700, parents=True, exist_ok=True)
            write_durably(target, path.read_bytes())
    for handover in reversed(handovers):  # An older one may have the checkpoints that the newest lacks.
        try:
            hand_over(handover, home / "handover", kit.folder)
        except LedgerError:
            if handover == handovers[0]:
                raise
    for lost in (path for handover in handovers for path in (handover / LOST).glob("*/")):
        hand_over(lost, home / "handover" / LOST / lost.name)
