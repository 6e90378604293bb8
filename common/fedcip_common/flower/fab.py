"""The Flower app. It is one file that points at the installed packages, in a folder that holds no secret."""

import secrets
import shlex
from pathlib import Path

import tomli_w

from fedcip_common.files import write_durably
from fedcip_common.flower.environment import prepare_home, private_environment

MANIFEST = """
[project]
name = "fedcip-federation"
version = "1.0.0"
description = "A FedCIP federation"
license = "LicenseRef-private"
dependencies = []

[tool.flwr.app]
publisher = "fedcip"
components = { serverapp = "fedcip_server.app:app", clientapp = "fedcip_client.app:app" }

[tool.flwr.app.config]
"""


def app_manifest(federation: str = "") -> bytes:
    """`federation` is the folder in which a simulation finds the kits."""
    return (MANIFEST + tomli_w.dumps({"federation": federation})).encode()


def app_bundle() -> bytes:
    """The manifest as a FAB."""
    from flwr.cli.build import build_fab_from_files  # Costs a second, which a simulation need not pay.

    return build_fab_from_files({"pyproject.toml": app_manifest()})[0]


def write_flower_files(staging: Path, home: Path) -> None:
    """For plain `flwr run`: the app, and a script that keeps Flower and Ray off the network."""
    home = home.resolve()
    (staging / "app").mkdir(exist_ok=True)
    (staging / "app" / "pyproject.toml").write_bytes(app_manifest(str(home)))
    prepare_home(staging / "flower")
    environment = private_environment(home / "flower")
    environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    exports = (f"export {key}={shlex.quote(value)}\n" for key, value in environment.items())
    write_durably(staging / "flower" / "env.sh", "".join(exports).encode())
