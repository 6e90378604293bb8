"""What an audit works from: the owner's kit, and the ledger and checkpoints that the server hands over."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Self

import safetensors.numpy

from fedcip_common.ckks.secret import CkksKey, GarbageError
from fedcip_common.config.schedule import Schedule
from fedcip_common.crypto import keys
from fedcip_common.errors import InputError, LedgerError
from fedcip_common.kit.bookmarks import supersedes
from fedcip_common.kit.checkpoints import checkpoint_path, load_checkpoint, parse_checkpoint
from fedcip_common.kit.handover import find_handovers, unpacked
from fedcip_common.kit.kits import INITIAL_FILE, OwnerKit, open_owner_kit
from fedcip_common.kit.relatives import Missing, find_family, name_of
from fedcip_common.kit.terms import Terms
from fedcip_common.ledger.file import LEDGER_FILE, Ledger, terms_of_ledger
from fedcip_common.ledger.history import KEPT, History
from fedcip_common.ledger.orders import clash, read_orders
from fedcip_common.ledger.records import Amended, Checkpoint, Enrolled, Finishing
from fedcip_common.model.layout import Integers, Weights


@dataclass(frozen=True)
class Evidence:
    """Of one federation."""

    terms: Terms
    ledger: Ledger
    secret: keys.AuditSecret
    initial: Weights = field(repr=False)
    owners_copy: Weights | None = field(repr=False)
    """The last model, with no fingerprint. Without it an audit can find evidence, but not its absence."""
    copy_is_current: bool = True
    enrolled: tuple[Enrolled, ...] = ()
    """Members whom the owner has enrolled and the ledger lacks, as after a restore. They count as members."""
    name: str = ""
    """Set in an audit of several federations."""
    earlier: Callable[[], dict[int, Weights]] = dict
    """Decrypts the carriers of the retained checkpoints other than the owner's copy, by number. If that is
    not the newest, it is among them too, in its place."""
    ordered: tuple[Amended | Finishing, ...] = ()
    """The owner's orders, which the server may have obeyed in records that the ledger lacks."""

    def __post_init__(self) -> None:
        if self.secret.commitment(self.ledger.opening.terms) != self.ledger.opening.commitment:
            raise InputError("The owner's secret is not the one to which the ledger's opening commits.")
        for member in self.enrolled:
            self.ledger.history.apply(member)

    @property
    def schedule(self) -> Schedule:
        """With the most rounds that the run was ever given."""
        amendments = (
            each for each in (*self.ledger.history.amendments, *self.ordered) if isinstance(each, Amended)
        )
        return self.terms.schedule(
            max([self.terms.federation.rounds, *(each.settings.rounds for each in amendments)])
        )

    @property
    def marked_positions(self) -> Integers:
        """A row for each member, in the ledger's order."""
        numbers = [member.region for member in self.ledger.history.members.values()]
        return self.terms.regions(self.secret, max(numbers) + 1)[numbers]


@dataclass(frozen=True)
class Scope:
    """The federations that one audit covers."""

    federations: tuple[Evidence, ...]
    missing: tuple[Missing, ...] = ()

    @classmethod
    def named(cls, opened: Sequence[tuple[OwnerKit, Evidence]], missing: Iterable[Missing]) -> Self:
        names = [name_of(kit) if len(opened) > 1 else "" for kit, _ in opened]
        federations = (
            replace(each, name=name + f"-{kit.secrets.commitment.hex()[:8]}" * (names.count(name) > 1))
            for name, (kit, each) in zip(names, opened, strict=True)
        )
        return cls(tuple(federations), tuple(missing))


def open_scope(federations: Sequence[Path], handovers: Sequence[Path] = ()) -> Scope:
    """These federations and their relatives. Each hand-over goes with the federation whose it is."""
    family = find_family(federations)
    asked = {open_owner_kit(federation).secrets.commitment for federation in federations}
    opened, missing = [], list(family.missing)
    with ExitStack() as stack:
        given = [stack.enter_context(unpacked(handover)) for handover in handovers]
        for kit, places in zip(family.kits, assign_handovers(family.kits, given), strict=True):
            try:
                opened.append((kit, _open(kit, places or find_handovers(kit.folder))))
            except InputError as error:
                if kit.secrets.commitment in asked:
                    raise
                missing.append(unopened(kit, error))
    return Scope.named(opened, missing)


def unopened(relative: OwnerKit, error: Exception) -> Missing:
    """It counts as a successor, whose lack costs an audit the more."""
    return Missing(
        role="successor", advice=f"The related federation {name_of(relative)} cannot be used. {error}"
    )


def assign_handovers(kits: Sequence[OwnerKit], handovers: Iterable[Path]) -> list[list[Path]]:
    """For each kit, its own. One that is nobody's goes to the first, which will say what is wrong."""
    digests, assigned = [kit.secrets.terms for kit in kits], [list[Path]() for _ in kits]
    for handover in handovers:
        terms = terms_of_ledger(handover / LEDGER_FILE)
        assigned[digests.index(terms) if terms in digests else 0].append(handover)
    return assigned


def open_evidence(federation: Path, handover: Path | None = None) -> Evidence:
    """Of this federation alone."""
    kit = open_owner_kit(federation)
    with unpacked(handover or kit.folder) as place:
        return _open(kit, [place] if handover else find_handovers(place))


def newest_ledger(kit: OwnerKit, handovers: Sequence[Path]) -> tuple[Ledger, list[Path]]:
    """The one that accounts for all the others, and the hand-overs that lie on its history, itself first."""
    ledgers = {handovers[0]: kit.read_ledger(handovers[0])}
    for place in handovers[1:]:
        with suppress(LedgerError):  # As while it is being copied in.
            ledgers[place] = kit.read_ledger(place)
    for place, ledger in ledgers.items():
        if all(supersedes(ledger, other, kit.terms) for other in ledgers.values()):
            older = (each for each in ledgers if each != place and not ledger.fork(ledgers[each]))
            return ledger, [place, *older]
    raise LedgerError(
        f"The ledgers in {' and '.join(map(str, ledgers))} tell different histories, so the server's kit was "
        "restored from a copy. Have `fedcip proceed` record the gap, or choose one with --handover."
    )


def _open(kit: OwnerKit, handovers: Sequence[Path]) -> Evidence:
    ledger, places = newest_ledger(kit, handovers)
    history = ledger.history
    initial = (kit.folder / INITIAL_FILE).read_bytes()
    if keys.digest(initial) != kit.terms.initial_digest:
        raise InputError(f"{kit.folder / INITIAL_FILE} is not the model that the federation started from.")
    copy = next(_copies(kit, history, places), None)
    enrolled, orders = [], read_orders(kit.folder, kit.terms.owner_key)
    for order in orders:
        if isinstance(order, Enrolled) and order.client not in history.members and not clash(order, history):
            history.apply(order)
            enrolled.append(order)
    return Evidence(
        kit.terms,
        ledger,
        kit.secrets.audit,
        safetensors.numpy.load(initial),
        copy and copy[1],
        copy_is_current=copy is None or _is_current(copy[0], history),
        enrolled=tuple(enrolled),
        earlier=_earlier(kit, _beside(copy[0], history, kit.terms.retained) if copy else [], places),
        ordered=tuple(dict.fromkeys(each for each in orders if isinstance(each, Amended | Finishing))),
    )


def _beside(copy: Checkpoint, history: History, retained: int) -> list[Checkpoint]:
    """A run that ends on its best model has sent later ones for training."""
    if copy.number + 1 in history.measured:
        return [each for each in history.kept(retained) if each.number]
    return history.checkpoints[1 : copy.number][-retained:]


def _earlier(
    kit: OwnerKit, checkpoints: Sequence[Checkpoint], handovers: Sequence[Path]
) -> Callable[[], dict[int, Weights]]:
    """The files are read at once, since they may be gone by the time that an audit wants them."""
    files, layout = {}, kit.terms.layout
    for checkpoint, folder in product(checkpoints, handovers):
        if checkpoint.number not in files:
            with suppress(FileNotFoundError):
                files[checkpoint.number] = checkpoint, checkpoint_path(folder, checkpoint.number).read_bytes()

    def decrypt() -> dict[int, Weights]:
        key, models = CkksKey(kit.secrets.ckks_key), {}
        for number, (checkpoint, content) in files.items():
            with suppress(GarbageError, ValueError):
                model = parse_checkpoint(content, checkpoint, kit.secrets.signing_key)
                weights = key.weights(model, layout)
                models[number] = {tensor.name: weights[tensor.name] for tensor in layout.carriers}
        return models

    return cache(decrypt)


def owners_copy(kit: OwnerKit, history: History, *handovers: Path) -> tuple[Checkpoint, Weights] | None:
    """The final checkpoint, or the newest of an open ledger. If it does not decrypt, its parent."""
    copy = next(_copies(kit, history, handovers), None)
    return copy if copy and _is_current(copy[0], history) else None


def _is_current(checkpoint: Checkpoint, history: History) -> bool:
    return checkpoint.number > (history.final or history.head).number - KEPT


def _copies(
    kit: OwnerKit, history: History, handovers: Sequence[Path]
) -> Iterator[tuple[Checkpoint, Weights]]:
    """The checkpoints at hand that decrypt, from the final one backwards."""
    key, layout = CkksKey(kit.secrets.ckks_key), kit.terms.layout
    for checkpoint in history.checkpoints[: (history.final or history.head).number + 1][::-1]:
        for folder in handovers:
            if checkpoint_path(folder, checkpoint.number).exists():
                with suppress(GarbageError):
                    model = load_checkpoint(folder, checkpoint, kit.secrets.signing_key)
                    yield checkpoint, key.weights(model, layout)
