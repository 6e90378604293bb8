"""Writes the compose files for a config. The config travels inside them, with its paths as mounted."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

import jinja2
import tomli_w

from fedcip_common.config import BUILT_IN_DATA, OWN_NAME, Config, split_address
from fedcip_common.errors import InputError

FILES = ("compose.yaml", "compose.gpu.yaml")
BANNER = "# Written by `fedcip compose write`"


def client_services(config: Config) -> dict[str, str]:
    """Each client's name, by that of its service and volume. A name of the user's need not suit Docker."""
    return {f"client-{index:02}": name for index, name in enumerate(config.federation.clients)}


def write_compose_files(config: Config, out: Path, source: Path) -> None:
    if not (source / "docker" / "Dockerfile").exists():
        raise InputError(f"There is no docker/Dockerfile in {source}. Give FedCIP's source with --source.")
    for path in (out / name for name in FILES):
        if path.exists() and not path.read_text().startswith(BANNER):
            raise InputError(f"{path} is not one that this command wrote, and will not be overwritten.")
    mounted, mounts = _as_mounted(config)
    host, port = split_address(config.deployment.server)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("fedcip.deployment"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["text"] = _literal
    templates.filters["quoted"] = lambda text: json.dumps(_literal(text), ensure_ascii=False)
    values = {
        "banner": BANNER,
        "source": os.path.relpath(source.resolve(), out.resolve()),
        "config": tomli_w.dumps(mounted.model_dump(mode="json", exclude_unset=True, exclude_none=True)),
        "clients": client_services(config),
        "mounts": lambda names: _mounts_of(names, mounts),
        "published": f"127.0.0.1:{port}" if host in ("localhost", "127.0.0.1") else port,
    }
    out.mkdir(parents=True, exist_ok=True)
    for name in FILES:
        (out / name).write_text(templates.get_template(f"{name}.jinja").render(values), "utf-8")


def _literal(text: str) -> str:
    """Compose would take a dollar sign for a variable."""
    return text.replace("$", "$$")


def _mounts_of(names: Iterable[str], mounts: dict[str, str]) -> dict[str, str]:
    """Where a path has a client's name in it, each client mounts only its own."""
    return {
        target.replace(OWN_NAME, name): path.replace(OWN_NAME, name)
        for name in names
        for target, path in mounts.items()
    }


def _as_mounted(config: Config) -> tuple[Config, dict[str, str]]:
    """The config as a container sees it, and for each of its paths there the one on this host."""
    task, mounts = config.task, dict[str, str]()

    def mount(setting: str, path: str) -> str:
        folder = f"{len(mounts)}/{OWN_NAME}" if OWN_NAME in path else len(mounts)
        target = f"/mnt/{folder}/{Path(path).name}"
        mounts[target] = path
        for each in _mounts_of(config.federation.clients, {target: path}).values():
            if not Path(each).exists():
                raise InputError(f"task.{setting}: there is nothing at {each}.")
        return target

    paths: dict[str, object] = {}
    if task.dataset not in BUILT_IN_DATA:
        paths["dataset"] = mount("dataset", task.dataset)
    if task.data_dir:
        paths["data_dir"] = mount("data-dir", task.data_dir)
    if task.import_path:
        paths["import_path"] = [mount("import-path", folder) for folder in task.import_path]
    return config.model_copy(update={"task": task.model_copy(update=paths)}), mounts
