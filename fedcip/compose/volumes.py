"""Provisions a federation in the owner's volume, and moves each other kit out to a volume of its own."""

import os
import shutil
import tomllib
from pathlib import Path

from fedcip.compose.files import client_services
from fedcip.owner.amendment import require_amendable
from fedcip.provisioning import provisioned, stored_config
from fedcip_common.config.loading import load_settings, parse_settings
from fedcip_common.config.models import Config, LocalSettings
from fedcip_common.errors import InputError
from fedcip_common.files import flush
from fedcip_common.kit.handover import hand_over
from fedcip_common.kit.kits import LOCAL_FILE, TERMS_FILE, write_local_settings
from fedcip_common.kit.paths import Paths
from fedcip_server.launch.proxy import PROXY_FILE, write_proxy_config


def provision_volumes(settings: str, federation: Path, volumes: Path, user: int) -> None:
    """It can be interrupted and run again. Once a kit has moved, it is left alone."""
    try:
        config = parse_settings(Config, tomllib.loads(settings), "FEDCIP_CONFIG")
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"FEDCIP_CONFIG is not TOML: {error}.") from error
    server = federation / "server"
    moves = {federation / "clients" / name: volumes / each for each, name in client_services(config).items()}
    moves[server] = volumes / "server"
    held = [volume for volume in moves.values() if (volume / TERMS_FILE).exists()]
    if held and not (federation / "owner").exists():
        raise InputError(
            f"The volume {held[0].name} holds a kit, and the owner's holds none. No kit is overwritten: "
            "restore the owner's volume, or start afresh under another project name."
        )
    with provisioned(config, federation, may_differ=True):  # The owner may have amended them since.
        require_amendable(federation, config.changes_from(stored_config(federation / "owner")))
        moved = federation / ".moved"
        if server.exists():  # It moves last, so the work is not done while it is here.
            hand_over(server, federation / "handover")
            _give(federation, user)
        for kit, volume in moves.items():
            shutil.rmtree(moved, ignore_errors=True)
            if kit.exists():
                shutil.copytree(kit, volume, dirs_exist_ok=True)
                _give(volume, user)
                kit.rename(moved)  # So that half a kit is never copied over a whole one.
        shutil.rmtree(moved, ignore_errors=True)
        for service, name in client_services(
            config
        ).items():  # Their containers do not see the owner's volume.
            own = load_settings(LocalSettings, volumes / service / LOCAL_FILE)
            if (filled := Paths.of(b"", config.task).filled_in(own, name)) != own:
                write_local_settings(volumes / service, filled)
                _give(volumes / service, user)
        (volumes / "proxy").mkdir(exist_ok=True)
        write_proxy_config(volumes / "server", volumes / "proxy" / PROXY_FILE)
        _give(volumes / "proxy", user)


def _give(volume: Path, user: int) -> None:
    for path in (*volume.rglob("*"), volume):
        os.chown(path, user, -1)
        flush(path)
