"""Opens the server's kit, and refuses it if it holds anything that decrypts."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from fedcip_common.ckks.public import is_secret_key
from fedcip_common.config.loading import load_settings
from fedcip_common.config.models import ServerSettings
from fedcip_common.errors import InputError
from fedcip_common.files import locked
from fedcip_common.kit.kits import SERVER_FILE, ServerKit, ServerSecrets, open_kit
from fedcip_common.kit.progress import Status, write_status
from fedcip_common.protocol.parcels import Parcels

LARGEST_KEY_FILE = 2**24


@contextmanager
def open_server_kit(folder: Path) -> Iterator[ServerKit]:
    """Two servers on one kit could show two sums from one parent, so the kit is locked while in use."""
    if not folder.is_dir():
        raise InputError(f"There is no server kit at {folder}.")
    with locked(folder, f"Another server is running on the kit {folder}."):
        refuse_secret_keys(folder)
        kit = open_kit(ServerSecrets, folder)
        Parcels.of(folder).clear()
        yield kit


@contextmanager
def reporting_errors(folder: Path) -> Iterator[None]:
    """In the kit's status file."""
    try:
        yield
    except Exception as error:
        state: Literal["stopped", "failed"] = "stopped" if isinstance(error, InputError) else "failed"
        with suppress(OSError):  # The error may be that the disk is full.
            write_status(folder, Status(state=state, message=str(error)))
        raise


def read_server_settings(folder: Path) -> ServerSettings:
    path = folder / SERVER_FILE
    return load_settings(ServerSettings, path) if path.exists() else ServerSettings()


def refuse_secret_keys(folder: Path) -> None:
    for path in folder.rglob("*"):
        try:
            content = path.read_bytes() if path.is_file() and path.stat().st_size <= LARGEST_KEY_FILE else b""
        except FileNotFoundError:  # Another of the server's processes has just renamed it.
            continue
        if b'"ckks_key"' in content or (content and is_secret_key(content)):
            raise InputError(
                f"The server will not start: {path} holds a CKKS secret key, which would open every upload. "
                "If the server's operator could have read it, start a new federation."
            )
