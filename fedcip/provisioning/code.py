"""Gathers the files that `deployment.code` puts in the kits."""

import sys
from pathlib import Path

from fedcip_common.config.models import Config
from fedcip_common.errors import InputError
from fedcip_common.kit.code import is_source
from fedcip_common.kit.kits import SECRETS_FILE

MOST_FILES, MOST_BYTES = 2000, 2**30


def gather_code(config: Config) -> dict[str, bytes]:
    """By their names under a folder of the import path. Every member gets them, so none may be data."""
    folders, files = [Path(each) for each in config.task.import_path], dict[str, Path]()
    for pattern in config.deployment.code:
        if Path(pattern).is_absolute() or ".." in Path(pattern).parts or not Path(pattern).parts:
            raise InputError(
                f"deployment.code: {pattern!r} must name something inside a folder of task.import-path."
            )
        found = {
            str(path.relative_to(folder)): path
            for folder in reversed(folders)
            for match in folder.glob(pattern)
            for path in (match, *match.rglob("*"))
            if path.is_file() and is_source(path.relative_to(folder))
        }
        if not found:
            raise InputError(f"deployment.code: {pattern!r} matches no file in a folder of task.import-path.")
        files |= found
    if len(files) > MOST_FILES or sum(path.stat().st_size for path in files.values()) > MOST_BYTES:
        raise InputError(f"deployment.code: a kit takes {MOST_FILES:,} files and 1 GiB at most.")
    data = config.data_of_founders(config.task.dataset, config.task.data_dir)
    for path in files.values():
        if path.name == SECRETS_FILE or (
            path.suffix != ".py" and any(map(path.resolve().is_relative_to, data))
        ):
            raise InputError(f"deployment.code: {path} is data or a key, and every member would get it.")
    if files and (lacking := [each for each in own_modules(config) if each not in files]):
        raise InputError(f"deployment.code lacks {lacking[0]}, which the settings name.")
    return {name: path.read_bytes() for name, path in sorted(files.items())}


def own_modules(config: Config) -> list[str]:
    """The files that members must import and have not installed. They are imported here already."""
    task, found = config.task, []
    for reference in (task.model, task.loaders, task.train, task.evaluate, config.training.optimizer):
        name = reference.partition(":")[0] if reference and ":" in reference else ""
        source = Path(getattr(sys.modules.get(name), "__file__", None) or "").resolve()
        for file in (Path(*name.split(".")) / "__init__.py", Path(name.replace(".", "/") + ".py")):
            found += [str(file)] * any((folder / file).resolve() == source for folder in task.import_path)
    return list(dict.fromkeys(found))
