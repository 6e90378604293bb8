"""Opens the server's kit, and refuses it if it holds anything that decrypts."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedcip_common.ckks.public import is_secret_key
from fedcip_common.errors import InputError
from fedcip_common.files import locked
from fedcip_common.kit.kits import ServerKit, ServerSecrets, open_kit

LARGEST_KEY_FILE = 2**24


@contextmanager
def open_server_kit(folder: Path) -> Iterator[ServerKit]:
    """Two servers on one kit could show two sums from one parent, so the kit is locked while in use."""
    if not folder.is_dir():
        raise InputError(f"There is no server kit at {folder}.")
    with locked(folder, f"Another server is running on the kit {folder}."):
        refuse_secret_keys(folder)
        yield open_kit(ServerSecrets, folder)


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
