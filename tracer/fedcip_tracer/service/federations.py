"""The federations that a service covers: those that it was given, and their relatives as they appear."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fedcip_common.errors import InputError
from fedcip_common.kit.checkpoints import wrapped_digest
from fedcip_common.kit.handover import find_handovers
from fedcip_common.kit.kits import OwnerKit, open_owner_kit
from fedcip_common.kit.relatives import Missing, find_family
from fedcip_common.ledger.file import HEAD_FILE, LEDGER_FILE, terms_of_ledger
from fedcip_tracer.evidence import Scope, assign_handovers, unopened
from fedcip_tracer.report.text import listed
from fedcip_tracer.service.handovers import Handovers, Held, Tell, handover_files


@dataclass(frozen=True)
class Holdings:
    """The newest hand-over of each federation."""

    held: tuple[Held, ...]
    missing: tuple[Missing, ...]

    @cached_property
    def scope(self) -> Scope:
        return Scope.named([(each.kit, each.evidence) for each in self.held], self.missing)

    @property
    def basis(self) -> str:
        """Changes whenever a measurement or a verdict could."""
        held = (f"{each.folder.name}+{len(each.evidence.ordered)}" for each in self.held)
        return " ".join([*held, *(each.advice for each in self.missing)])


class Federations:
    """Not safe to share between threads."""

    def __init__(
        self, folders: Sequence[Path], handovers: Sequence[Path], store: Path, incoming: Path, tell: Tell
    ) -> None:
        self._tell = tell
        self._given, self._store, self._incoming = handovers, store, incoming
        self._kits = [open_owner_kit(folder) for folder in folders]
        self._handovers: dict[bytes, Handovers] = {}
        """By the digest of the federation's terms."""
        owners = {terms_of_ledger(path) for path in store.glob(f"handovers/*/{LEDGER_FILE}")} - {None}
        self._first = next(iter(owners), None) or self._kits[0].secrets.terms
        """The store's folder `handovers` is this federation's."""
        if self._first not in (kit.secrets.terms for kit in find_family(folders).kits):
            raise InputError(
                f"The cases in {store} are another federation's. Give it too, or choose another --store."
            )
        for kit in self._kits:
            self._of(kit).newest()

    def newest(self) -> Holdings:
        try:
            family = find_family(kit.folder for kit in self._kits)
            kits, missing = family.kits, list(family.missing)
        except InputError as error:
            kits, missing = self._kits, [Missing(role="successor", advice=str(error))]
        held = []
        for kit in kits:
            try:
                held.append(self._of(kit).newest())
            except InputError as error:
                missing.append(unopened(kit, error))
        return Holdings(tuple(held), tuple(missing))

    def problem(self, kit: OwnerKit) -> str | None:
        return self._of(kit).problem

    def bring_in(self, given: Mapping[str, Path]) -> tuple[OwnerKit, list[str]]:
        """Files under any names. Returns the kit of the federation whose they are, and what has changed."""
        files, rest = dict[str, Path](), dict(given)
        for name in (LEDGER_FILE, HEAD_FILE):
            alike = [each for each in rest if each.lower().endswith(Path(name).suffix)]
            if found := [each for each in alike if Path(each).name == name] or alike * (len(alike) == 1):
                files[name] = rest.pop(min(found, key=len))
        terms = terms_of_ledger(files[LEDGER_FILE]) if LEDGER_FILE in files else None
        handovers = self._handovers.get(terms or b"") or self._of(self._kits[0])
        digests = {name: wrapped_digest(path) for name, path in rest.items()}
        for each in self._handovers.values() if not files else ():  # Checkpoints may follow their ledger.
            held = each.newest()
            if any(point.digest in digests.values() for point in held.evidence.ledger.history.checkpoints):
                handovers, files = each, handover_files(held.folder)
        for name, digest in digests.items():
            if digest or re.fullmatch(r"[0-9]{6}\.ckks", Path(name).name):
                files[digest.hex() if digest else Path(name).name] = rest.pop(name)
        news = handovers.bring_in(files) or ["Nothing has changed: the tracer already held all of this."]
        return handovers.kit, news + [f"No part of a hand-over: {listed(list(rest))}."] * bool(rest)

    def _of(self, kit: OwnerKit) -> Handovers:
        if (terms := kit.secrets.terms) not in self._handovers:
            name = "handovers" if terms == self._first else f"handovers-{kit.secrets.commitment.hex()[:16]}"
            self._handovers[terms] = Handovers(
                kit, self._store / name, self._incoming, lambda: self._places(kit), self._tell
            )
        return self._handovers[terms]

    def _places(self, kit: OwnerKit) -> list[Path]:
        kits = find_family(each.folder for each in self._kits).kits if self._given else [kit]
        assigned = zip(kits, assign_handovers(kits, self._given), strict=True)
        own = [
            place for each, places in assigned if each.secrets.terms == kit.secrets.terms for place in places
        ]
        return own or find_handovers(kit.folder)
