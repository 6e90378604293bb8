"""Writes the compose files for a config. The config travels inside them, with its paths as mounted."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

import jinja2
import tomli_w

from fedcip.compose.mounts import Mounts
from fedcip_common.config.models import Config, split_address
from fedcip_common.errors import InputError

FILES = ("compose.yaml", "compose.gpu.yaml")
BANNER = "# Written by `fedcip compose write`"


def client_services(config: Config) -> dict[str, str]:
    """Each client's name, by that of its service and volume. A name of the user's need not suit Docker."""
    return {f"client-{index:02}": name for index, name in enumerate(config.federation.clients)}


def write_compose_files(
    config: Config,
    out: Path,
    source: Path,
    shared: Sequence[Path] = (),
    packages: Sequence[str] = (),
    torch_index: str | None = None,
) -> None:
    for package in packages:
        if not re.fullmatch(r"\w[\w.,<>=!~*+\[\]-]*", package):
            raise InputError(
                f"--package: {package!r} is no package. Write one such as timm>=1, with no space."
            )
    if not (source / "docker" / "Dockerfile").exists():
        raise InputError(f"There is no docker/Dockerfile in {source}. Give FedCIP's source with --source.")
    for path in (out / name for name in FILES):
        if path.exists() and not path.read_text().startswith(BANNER):
            raise InputError(f"{path} is not one that this command wrote, and will not be overwritten.")
    mounts = Mounts(config, shared)
    host, port = split_address(config.deployment.server)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("fedcip.compose"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["text"] = _literal
    templates.filters["quoted"] = lambda text: json.dumps(_literal(text), ensure_ascii=False)
    values = {
        "banner": BANNER,
        "source": os.path.relpath(source.resolve(), out.resolve()),
        "config": tomli_w.dumps(mounts.config.model_dump(mode="json", exclude_unset=True, exclude_none=True)),
        "clients": client_services(config),
        "packages": " ".join(packages),
        "torch_index": torch_index,
        "mounts": mounts.of,
        "published": f"127.0.0.1:{port}" if host in ("localhost", "127.0.0.1") else port,
    }
    out.mkdir(parents=True, exist_ok=True)
    for name in FILES:
        (out / name).write_text(templates.get_template(f"{name}.jinja").render(values), "utf-8")


def _literal(text: str) -> str:
    """Compose would take a dollar sign for a variable."""
    return text.replace("$", "$$")
