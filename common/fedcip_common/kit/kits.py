"""Kits: the folders that the owner, the server and each client work from.

Each holds the public `terms.json` and its own secrets in `kit.json`.
"""

import json
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Literal

import tomli_w
from pydantic import Field

from fedcip_common.config.models import LocalSettings, ServerSettings
from fedcip_common.crypto import keys
from fedcip_common.errors import InputError
from fedcip_common.files import write_durably
from fedcip_common.kit.preparation import Preparation, read_preparation
from fedcip_common.kit.terms import Terms
from fedcip_common.ledger.file import Ledger, read_ledger
from fedcip_common.schema import Schema

TERMS_FILE = "terms.json"
SECRETS_FILE = "kit.json"
INITIAL_FILE = "initial.safetensors"
FIXED_FILE = "fixed.safetensors"
KNOWN_ANSWER_FILE = "known-answer.safetensors"
LOCAL_FILE = "client.toml"
SERVER_FILE = "server.toml"
LOG_FILE = "client.log"
FINAL_FILE = "model.safetensors"
BOOKMARK_FILE = "bookmark.json"


class OwnerSecrets(Schema):
    format: Literal["fedcip-owner-kit/1"] = "fedcip-owner-kit/1"
    terms: bytes
    master: bytes = Field(repr=False)
    ckks_key: bytes = Field(repr=False)

    @property
    def audit(self) -> keys.AuditSecret:
        return audit_secret(self.master)

    @property
    def commitment(self) -> bytes:
        """It also tells one federation from another."""
        return self.audit.commitment(self.terms)

    @property
    def signing_key(self) -> bytes:
        return owner_signing_key(self.master)


def audit_secret(master: bytes) -> keys.AuditSecret:
    return keys.AuditSecret(keys.derive(master, "audit"))


def owner_signing_key(master: bytes) -> bytes:
    return keys.derive(master, "signing")


class ServerSecrets(Schema):
    format: Literal["fedcip-server-kit/1"] = "fedcip-server-kit/1"
    terms: bytes
    signing_key: bytes = Field(repr=False)
    fingerprint_key: bytes = Field(repr=False)


class ClientSecrets(Schema):
    format: Literal["fedcip-client-kit/1"] = "fedcip-client-kit/1"
    terms: bytes
    name: str
    signing_key: bytes = Field(repr=False)
    mark_key: bytes = Field(repr=False)
    positions: tuple[int, ...] = Field(repr=False)
    ckks_key: bytes = Field(repr=False)


@dataclass(frozen=True)
class Kit[S: (OwnerSecrets, ServerSecrets, ClientSecrets)]:
    folder: Path
    terms: Terms
    secrets: S

    @cached_property
    def preparation(self) -> Preparation | None:
        """The owner and the clients have it."""
        return read_preparation(self.folder, self.terms)

    def read_ledger(self, folder: Path) -> Ledger:
        return read_ledger(folder, self.terms.server_key, self.secrets.terms)


OwnerKit = Kit[OwnerSecrets]
ServerKit = Kit[ServerSecrets]
ClientKit = Kit[ClientSecrets]


def open_kit[S: (OwnerSecrets, ServerSecrets, ClientSecrets)](kind: type[S], folder: Path) -> Kit[S]:
    try:
        content, terms = (folder / SECRETS_FILE).read_bytes(), (folder / TERMS_FILE).read_bytes()
    except (FileNotFoundError, NotADirectoryError) as error:
        raise InputError(f"{folder} is no {_role(kind)} kit: there is no {error.filename}.") from None
    secrets: S = _parse_secrets(kind, content, folder)
    if keys.digest(terms) != secrets.terms:
        raise InputError(f"{folder / TERMS_FILE} was edited. A federation's terms cannot change.")
    return Kit(folder, parse_terms(terms), secrets)


def open_owner_kit(federation: Path) -> OwnerKit:
    """`federation` is the folder that `fedcip init` made, or the owner's kit in it."""
    return open_kit(
        OwnerSecrets, federation if (federation / SECRETS_FILE).exists() else federation / "owner"
    )


def _role(kind: type[Schema]) -> str:
    return kind.__name__.removesuffix("Secrets").lower()


@lru_cache(maxsize=16)
def _parse_secrets[S: (OwnerSecrets, ServerSecrets, ClientSecrets)](
    kind: type[S], content: bytes, folder: Path
) -> S:
    """A client opens its kit for each message, and the CKKS key in it is long."""
    try:
        if (found := json.loads(content)["format"]) != kind.model_fields["format"].default:
            raise InputError(
                f"{folder} is no {_role(kind)} kit that this release knows: its format is {found!r}."
            )
        return kind.model_validate_json(content)
    except ValueError, KeyError, TypeError:
        raise InputError(f"{folder / SECRETS_FILE} is damaged. Restore it from a copy.") from None


@lru_cache(maxsize=4)
def parse_terms(content: bytes) -> Terms:
    try:
        return Terms.model_validate_json(content)
    except ValueError:
        raise InputError("The federation's terms are from a later release. Upgrade FedCIP.") from None


def write_kit[S: (OwnerSecrets, ServerSecrets, ClientSecrets)](
    folder: Path, terms: bytes, secrets: S
) -> Kit[S]:
    folder.mkdir(0o700, parents=True)
    write_durably(folder / TERMS_FILE, terms)
    write_durably(folder / SECRETS_FILE, secrets.model_dump_json(indent=1).encode())
    return Kit(folder, parse_terms(terms), secrets)


def write_local_settings(folder: Path, settings: LocalSettings) -> None:
    write_durably(folder / LOCAL_FILE, tomli_w.dumps(settings.model_dump(exclude_none=True)).encode())


def write_server_settings(folder: Path, settings: ServerSettings) -> None:
    write_durably(folder / SERVER_FILE, tomli_w.dumps(settings.model_dump(exclude_defaults=True)).encode())


def client_folders(federation: Path) -> list[Path]:
    """The client kits in a folder that `fedcip init` made."""
    paths = (path for path in (federation / "clients").iterdir() if not path.name.startswith("."))
    return sorted(paths, key=str)  # Comparing paths is slow, and a simulation asks for each message.
