"""What an audit works from: the owner's kit, and the ledger and checkpoints that the server hands over."""

from dataclasses import dataclass, field
from pathlib import Path

import safetensors.numpy

from fedcip_common import keys
from fedcip_common.checkpoints import KEPT, checkpoint_path, load_checkpoint
from fedcip_common.ckks_secret import CkksKey, OffGridError
from fedcip_common.errors import InputError
from fedcip_common.history import History
from fedcip_common.kits import INITIAL_FILE, SECRETS_FILE, OwnerKit, OwnerSecrets, open_kit
from fedcip_common.layout import Integers, Weights
from fedcip_common.ledger import LEDGER_FILE, Ledger
from fedcip_common.marks import regions
from fedcip_common.records import Checkpoint
from fedcip_common.terms import Terms


@dataclass(frozen=True)
class Evidence:
    terms: Terms
    ledger: Ledger
    secret: keys.AuditSecret
    initial: Weights = field(repr=False)
    owners_copy: Weights | None = field(repr=False)
    """The last model, with no fingerprint. Without it an audit is weaker, and no less sound."""

    def __post_init__(self) -> None:
        if self.secret.commitment(self.ledger.opening.terms) != self.ledger.opening.commitment:
            raise InputError("The owner's secret is not the one to which the ledger's opening commits.")

    @property
    def marked_positions(self) -> Integers:
        """A row for each member, in the ledger's order."""
        numbers = [member.region for member in self.ledger.history.members.values()]
        return regions(self.secret.region_key, self.terms.layout, self.terms.marks.bits, max(numbers) + 1)[
            numbers
        ]


def open_owner_kit(federation: Path) -> OwnerKit:
    """`federation` is the folder that `fedcip init` made, or the owner's kit in it."""
    return open_kit(
        OwnerSecrets, federation if (federation / SECRETS_FILE).exists() else federation / "owner"
    )


def find_handover(federation: Path) -> Path:
    """The server's own kit if it is at hand, or else what it handed over."""
    places = [federation / "server", federation / "handover", federation / "owner" / "handover"]
    if (federation / SECRETS_FILE).exists():
        places = [federation / "handover", federation.resolve().parent / "server"]
    for place in places:
        if (place / LEDGER_FILE).exists():
            return place
    raise InputError(f"There is no {LEDGER_FILE} in {' or '.join(map(str, places))}.")


def open_evidence(federation: Path, handover: Path | None = None) -> Evidence:
    kit = open_owner_kit(federation)
    handover = handover or find_handover(federation)
    ledger = kit.read_ledger(handover)
    initial = (kit.folder / INITIAL_FILE).read_bytes()
    if keys.digest(initial) != kit.terms.initial_digest:
        raise InputError(f"{kit.folder / INITIAL_FILE} is not the model that the federation started from.")
    copy = owners_copy(kit, ledger.history, handover)
    return Evidence(kit.terms, ledger, kit.secrets.audit, safetensors.numpy.load(initial), copy and copy[1])


def owners_copy(kit: OwnerKit, history: History, handover: Path) -> tuple[Checkpoint, Weights] | None:
    """The newest checkpoint at hand that decrypts, up to the final one."""
    key, layout = CkksKey(kit.secrets.ckks_key), kit.terms.layout
    for checkpoint in history.checkpoints[: (history.final or history.head).number + 1][::-1][:KEPT]:
        if checkpoint_path(handover, checkpoint.number).exists():
            try:
                return checkpoint, layout.from_grid(
                    key.decrypt(load_checkpoint(handover, checkpoint), layout.size)
                )
            except OffGridError:
                continue
    return None
