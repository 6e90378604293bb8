"""Tries a member's set-up, part by part. It takes no part in the run, and keeps no setting."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import httpx

from fedcip_client.launch.connection import explain, fleet_of, proxy_for
from fedcip_client.launch.node import changed_settings
from fedcip_client.launch.worker import working
from fedcip_client.settings import local_settings
from fedcip_common.config.loading import load_settings
from fedcip_common.config.models import LocalSettings, split_address
from fedcip_common.errors import InputError
from fedcip_common.files import locked
from fedcip_common.kit.code import CODE_FOLDER
from fedcip_common.kit.credentials import Contact, read_contact
from fedcip_common.kit.kits import LOCAL_FILE, ClientSecrets, open_kit

PATIENCE = 20
"""Seconds for the server to answer."""


class Finding(NamedTuple):
    part: str
    is_sound: bool
    text: str


def check_client(folder: Path, server: str | None, changes: Mapping[str, object]) -> Iterator[Finding]:
    kit = open_kit(ClientSecrets, folder.resolve())
    contact = read_contact(kit.folder)
    split_address(address := server or contact.server)
    held = changed_settings(load_settings(LocalSettings, kit.folder / LOCAL_FILE), changes, contact)
    settings = local_settings(kit, held)
    code = f", with {len(kit.terms.code)} pinned files in {folder / CODE_FOLDER}" * bool(kit.terms.code)
    yield Finding("Kit", True, f"of {kit.secrets.name}{code}.")
    with locked(kit.folder, f"A client is running on the kit {folder}.", 0), working(kit.folder) as worker:
        yield _tried("Server", lambda: _connect(contact, address, settings))
        yield _tried("Device", lambda: worker.check_device(settings))
        yield (model := _tried("Model", lambda: worker.check_model(settings)))
        if model.is_sound:
            yield _tried("Data", lambda: worker.check_data(settings))


def _connect(contact: Contact, address: str, settings: LocalSettings) -> str:
    try:
        with fleet_of(contact.model_copy(update={"offline_after": PATIENCE}), address, settings).session(
            lambda: None
        ):
            proxy = proxy_for(address)
    except (httpx.HTTPError, ValueError) as error:
        raise InputError(explain(error, address)[0]) from None
    way = f" through the proxy at {proxy}" if proxy else ""
    return f"{address} is reached{way}. Its certificate holds, the clocks agree, and it admits this node"


def _tried(part: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(part, True, check() + ".")
    except InputError as error:
        return Finding(part, False, str(error))
