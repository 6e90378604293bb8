"""Makes a federation's kits. They appear all at once or not at all, and no kit is ever overwritten."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedcip_common.config.models import Config
from fedcip_common.config.steering import Training
from fedcip_common.errors import InputError
from fedcip_common.files import flush, locked, write_durably
from fedcip_common.kit.kits import open_owner_kit
from fedcip_common.kit.paths import PATHS_FILE
from fedcip_common.kit.relatives import link

STAGING = ".staging"
READY = "ready"
CONFIG_FILE = "config.json"
PARTS = (PATHS_FILE, "app", "flower", "clients", "server", "owner")
"""In the order in which they are moved into place. A folder with `owner` is whole."""


@contextmanager
def provisioned(
    config: Config, out: Path, after: Path | None = None, may_differ: bool = False
) -> Iterator[None]:
    """Make the kits unless `out` has them already, and hold its lock.

    `after` is the federation from whose final model this one starts. Unless they `may_differ`, the
    settings must be those of the kits.
    """
    plan = None
    if not any((out / name).exists() for name in (*PARTS, f"{STAGING}/{READY}")):
        from fedcip.provisioning.plan import make_plan  # Imports torch, which a resumed run need not.

        plan = make_plan(config, after)  # Before the folder is made, so bad input leaves nothing behind.
    out.mkdir(0o700, parents=True, exist_ok=True)
    with locked(out, f"Another FedCIP command is working in {out}.", patience=15):
        staging = out / STAGING
        if not (staging / READY).exists():
            shutil.rmtree(staging, ignore_errors=True)
            if plan and not any((out / name).exists() for name in PARTS):
                from fedcip.provisioning.issuing import issue_kits

                issue_kits(config, plan, staging, out)
                store_config(staging / "owner", config)
                write_durably(staging / READY, b"")
        del plan
        if staging.exists():
            _move_into_place(staging, out)
        _require_whole(out)
        before = stored_config(out / "owner")
        if not may_differ and (changed := like(before, config).changes_from(before)):
            raise InputError(
                f"{out} holds a federation with other settings ({', '.join(changed)}), and its keys will "
                "not be overwritten. Choose another folder, or change this one's settings with `fedcip "
                "amend`."
            )
        if after:
            _link(after, out)
        yield


def provision(config: Config, out: Path, after: Path | None = None) -> None:
    with provisioned(config, out, after):
        pass


def stored_config(owner: Path) -> Config:
    """The settings from which the owner's kit was made, as they were last amended."""
    try:
        return Config.model_validate_json((owner / CONFIG_FILE).read_bytes())
    except ValueError:
        raise InputError(f"{owner / CONFIG_FILE} is damaged, or from a later release.") from None


def store_config(owner: Path, config: Config) -> None:
    write_durably(owner / CONFIG_FILE, config.model_dump_json(indent=1).encode())


def like(before: Config, now: Config) -> Config:
    """`now`, without the defaults that suit a model or a data set, if `before` ran without them."""
    given = now.training.model_fields_set
    usual = Training().model_copy(update={name: getattr(now.training, name) for name in given})
    suited = [name for name, value in usual if value != getattr(now.training, name)]
    had_none = all(getattr(before.training, name) == getattr(usual, name) for name in suited)
    return now.model_copy(update={"training": usual}) if had_none else now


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


def _require_whole(out: Path) -> None:
    if not (out / "owner" / CONFIG_FILE).exists():
        taken = ", ".join(name for name in PARTS if (out / name).exists())
        raise InputError(
            f"{out} already holds {taken}, which will not be overwritten. Choose another folder."
        )
