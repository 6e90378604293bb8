"""Makes a federation's kits. They appear all at once or not at all, and no kit is ever overwritten."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedcip_common.config.models import Config
from fedcip_common.errors import InputError
from fedcip_common.files import flush, locked, write_durably
from fedcip_common.kit.kits import open_owner_kit
from fedcip_common.kit.relatives import link

STAGING = ".staging"
READY = "ready"
CONFIG_FILE = "config.json"
PARTS = ("app", "flower", "clients", "server", "owner")
"""In the order in which they are moved into place. A folder with `owner` is whole."""


@contextmanager
def provisioned(config: Config, out: Path, after: Path | None = None) -> Iterator[int]:
    """Make the kits unless `out` has them already, and hold its lock. Yields the lock's descriptor.

    `after` is the federation from whose final model this one starts.
    """
    plan = None
    if not any((out / name).exists() for name in (*PARTS, f"{STAGING}/{READY}")):
        from fedcip.provisioning.plan import make_plan  # Imports torch, which a resumed run need not.

        plan = make_plan(config, after)  # Before the folder is made, so bad input leaves nothing behind.
    out.mkdir(0o700, parents=True, exist_ok=True)
    with locked(out, f"Another FedCIP command is working in {out}.", patience=15) as lock:
        staging = out / STAGING
        if not (staging / READY).exists():
            shutil.rmtree(staging, ignore_errors=True)
            if plan and not any((out / name).exists() for name in PARTS):
                from fedcip.provisioning.issuing import issue_kits

                issue_kits(config, plan, staging, out)
                write_durably(staging / "owner" / CONFIG_FILE, config.model_dump_json(indent=1).encode())
                write_durably(staging / READY, b"")
        del plan
        if staging.exists():
            _move_into_place(staging, out)
        _require_same_settings(config, out)
        if after:
            _link(after, out)
        yield lock


def provision(config: Config, out: Path, after: Path | None = None) -> None:
    with provisioned(config, out, after):
        pass


def stored_config(owner: Path) -> Config:
    """The settings from which the owner's kit was made."""
    try:
        return Config.model_validate_json((owner / CONFIG_FILE).read_bytes())
    except ValueError:
        raise InputError(f"{owner / CONFIG_FILE} is damaged, or from a later release.") from None


def _move_into_place(staging: Path, out: Path) -> None:
    for name in PARTS:
        if (staging / name).exists():
            (staging / name).rename(out / name)
    flush(out)
    shutil.rmtree(staging)


def _link(after: Path, out: Path) -> None:
    predecessor, successor = open_owner_kit(after), open_owner_kit(out)
    if not successor.terms.after or successor.terms.after.commitment != predecessor.secrets.commitment:
        raise InputError(f"{out} holds a federation that did not start from {after}. Choose another folder.")
    link(predecessor, successor)


def _require_same_settings(config: Config, out: Path) -> None:
    path = out / "owner" / CONFIG_FILE
    if not path.exists():
        taken = ", ".join(name for name in PARTS if (out / name).exists())
        raise InputError(
            f"{out} already holds {taken}, which will not be overwritten. Choose another folder."
        )
    before, now = stored_config(path.parent).model_dump(), config.model_dump()
    if changed := [
        f"{table}.{key}" for table in now for key in now[table] if now[table][key] != before[table][key]
    ]:
        raise InputError(
            f"{out} holds a federation with other settings ({', '.join(changed)}), and its keys will not be "
            f"overwritten. Choose another folder, or resume with the settings in {path}."
        )
