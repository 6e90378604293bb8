"""How Flower is reached, and kept with Ray from contacting anything that the user did not name."""

import os
import re
import site
import sysconfig
from pathlib import Path

LOOPBACK = "127.0.0.1"
KIT_VARIABLE = "FEDCIP_SERVER_KIT"
"""Tells a deployed ServerApp where its kit is."""
FLEET_PATH = "/v1/fleet/"
FLEET_CALLS = (
    "activate-node",
    "deactivate-node",
    "send-node-heartbeat",
    "pull-messages",
    "pull-object",
    "confirm-message-received",
    "push-messages",
    "push-object",
)
"""All that a registered node calls, from its login on."""
PARCEL_PATH = "/v1/parcel"
NONCE_HEADER, OFFSET_HEADER, SECRET_HEADER = "fedcip-nonce", "upload-offset", "fedcip-secret"
LARGEST_REQUEST = 8 * 2**20
"""A parcel travels in pieces of this size."""
SWITCHES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "ORT_DISABLE_TELEMETRY": "1",  # ONNX Runtime's, which other libraries import if it is installed.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Keeps Ray on 127.0.0.1, on Linux too.
}


def go_offline() -> None:
    """Flower reads these when it is imported, so this runs when `fedcip_common` is."""
    os.environ.update(SWITCHES)


def no_proxy(*more: str) -> str:
    """The user's list, with these hosts. Httpx would fail on an IPv6 network, or an address in brackets."""
    given = (os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")).split(",")
    hosts = [each.strip(" []") for each in given if not re.search(r":.*:.*/|\]:", each)]
    return "*" if "*" in hosts else ",".join(dict.fromkeys(filter(None, [*hosts, *more])))


def flower_environment() -> dict[str, str]:
    """Flower starts its parts by name, and they must reach each other without a proxy."""
    return os.environ | {
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]),
        "no_proxy": no_proxy(LOOPBACK),
        "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.2",
    }


def prepare_home(home: Path) -> None:
    home.mkdir(0o700, parents=True, exist_ok=True)
    # Without this file, Ray asks the cloud metadata addresses who hosts it, even with statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")


def private_environment(home: Path) -> dict[str, str]:
    """The variables that send Flower and Ray to a prepared home."""
    return SWITCHES | {
        "HOME": str(home),
        "FLWR_HOME": str(home / "flwr"),
        "RAY_worker_niceness": "0",  # At Ray's 15, any other busy process starves the simulated clients.
        # The user's own packages and cached models stay where they were.
        "PYTHONUSERBASE": site.getuserbase(),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
    }
