"""Federations that start from one another's models. Each owner's kit says where its relatives were.

A model carries marks of its whole line of descent, so an audit of one federation needs them all.
"""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fedcip_common.errors import InputError
from fedcip_common.files import write_durably
from fedcip_common.kit.kits import OwnerKit, open_owner_kit
from fedcip_common.schema import Schema

RELATIVES = "relatives"
"""The folder in an owner's kit. In a backup it holds the relatives' kits too."""
Role = Literal["predecessor", "successor"]


class Link(Schema):
    format: Literal["fedcip-link/1"] = "fedcip-link/1"
    role: Role
    commitment: bytes
    places: tuple[str, ...]
    """The relative's owner's kit: from this kit, so that the two can move together, and from the root."""


class Missing(Schema):
    """A relative that an audit needs and lacks."""

    role: Role
    advice: str


@dataclass(frozen=True)
class Family:
    kits: list[OwnerKit]
    """Those that were asked for come first."""
    missing: list[Missing]


def link(predecessor: OwnerKit, successor: OwnerKit) -> None:
    _write_link(predecessor, "successor", successor)
    _write_link(successor, "predecessor", predecessor)


def _write_link(kit: OwnerKit, role: Role, other: OwnerKit) -> None:
    place, commitment = other.folder.resolve(), other.secrets.commitment
    places = os.path.relpath(place, kit.folder.resolve()), str(place)
    path = kit.folder / RELATIVES / f"{commitment.hex()[:16]}.json"
    content = Link(role=role, commitment=commitment, places=places).model_dump_json(indent=1).encode()
    if not path.exists() or path.read_bytes() != content:
        path.parent.mkdir(exist_ok=True)
        write_durably(path, content)


def find_family(federations: Iterable[Path]) -> Family:
    """These federations, and all that descend from them or that they descend from."""
    found: dict[bytes, OwnerKit] = {}
    for kit in map(open_owner_kit, federations):
        found.setdefault(kit.secrets.commitment, kit)
    missing: dict[bytes, Missing] = {}
    for kit in (kits := list(found.values())):  # It grows.
        for path, wanted in _links(kit):
            if wanted.commitment in found:
                continue
            places = [*sorted(path for each in kits for path in (each.folder / RELATIVES).glob("*/"))]
            places += [kit.folder.resolve() / place for place in wanted.places]
            if relative := next((each for each in _kits(places) if _is(each, wanted)), None):
                kits.append(found.setdefault(wanted.commitment, relative))
            else:
                never = f" If it never sent out a model, delete {path}." if wanted.role == "successor" else ""
                where = f"is no longer in {wanted.places[-1]}" if wanted.places else "is not at hand"
                advice = f"A {wanted.role} of the federation {where}. Give it as another --federation.{never}"
                missing[wanted.commitment] = Missing(role=wanted.role, advice=advice)
    return Family(kits, [each for commitment, each in missing.items() if commitment not in found])


def name_of(kit: OwnerKit) -> str:
    """What people call the federation: its folder."""
    folder = kit.folder.resolve()
    return folder.parent.name if folder.name == "owner" else folder.name


def _links(kit: OwnerKit) -> Iterator[tuple[Path, Link]]:
    paths = sorted((kit.folder / RELATIVES).glob("*.json"))
    if kit.terms.after:  # The terms say so even if the link is lost.
        yield kit.folder, Link(role="predecessor", commitment=kit.terms.after.commitment, places=())
    for path in paths:
        try:
            yield path, Link.model_validate_json(path.read_bytes())
        except ValueError:
            raise InputError(f"{path} is damaged, or from a later release.") from None


def _kits(places: Iterable[Path]) -> Iterator[OwnerKit]:
    for place in places:
        try:
            yield open_owner_kit(place.resolve())
        except InputError:
            continue


def _is(kit: OwnerKit, wanted: Link) -> bool:
    return kit.secrets.commitment == wanted.commitment
