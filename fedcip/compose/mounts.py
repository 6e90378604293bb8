"""Which of the owner's files each member's container sees: the model's code, and its own data alone."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from fedcip_common.config.models import BUILT_IN_DATA, OWN_NAME, Config
from fedcip_common.errors import InputError

CODE = (".py", ".so")
MOST_MOUNTS = 200


class Mounts:
    def __init__(self, config: Config, shared: Sequence[Path] = ()) -> None:
        """`shared` are files and folders beside the code that everyone may read, such as public weights."""
        task, self._members = config.task, config.federation.clients
        self._data: dict[str, str] = {}
        """For each path in a container the one on this host. Both may have a place for the member's name."""
        self._code: dict[str, Path] = {}
        paths: dict[str, object] = {}
        if task.dataset not in BUILT_IN_DATA:
            paths["dataset"] = self._mount_data(config, "dataset", task.dataset)
        if task.data_dir:  # Only loaders and the named data sets read it.
            is_read = task.loaders or task.dataset in BUILT_IN_DATA
            paths["data_dir"] = self._mount_data(config, "data-dir", task.data_dir) if is_read else None
        folders, extras = [Path(each) for each in task.import_path], [each.resolve() for each in shared]
        data = config.data_of_founders(*self._data.values())
        for extra in extras:
            if not (extra.exists() and any(map(extra.is_relative_to, folders))):
                raise InputError(f"--with: {extra} is nothing in a folder of task.import-path.")
            if held := next((path for path in data if path.is_relative_to(extra)), None):
                raise InputError(f"--with: {extra} would show {held} to every member.")
        if folders:
            paths["import_path"] = [self._mount_code(folder, extras) for folder in folders]
        self.config = config.model_copy(update={"task": task.model_copy(update=paths)})
        """As a container sees it."""

    def of(self, names: Sequence[str]) -> dict[str, str]:
        """For each path in the container of these members, the one on this host."""
        mounts = {}
        for target, path in self._data.items():
            for name in names:
                source = Path(path.replace(OWN_NAME, name))
                for part in self._without_others(source, set(names)):
                    mounts[str(target.replace(OWN_NAME, name) / part.relative_to(source))] = str(part)
        return mounts | {target: str(path) for target, path in self._code.items()}

    def _mount_data(self, config: Config, setting: str, path: str) -> str:
        folder = f"{len(self._data)}/{OWN_NAME}" if OWN_NAME in path else len(self._data)
        self._data[target := f"/mnt/{folder}/{Path(path).name}"] = path
        for each in sorted(config.data_of_founders(path)):
            if not each.exists():
                raise InputError(f"task.{setting}: there is nothing at {each}.")
        return target

    def _without_others(self, source: Path, names: set[str]) -> list[Path]:
        """A loader may pick its member's part of a common folder by name."""
        entries = sorted(source.iterdir()) if source.is_dir() and self.config.task.loaders else []
        others = {name.casefold() for name in self._members if name not in names}
        own = [
            each
            for each in entries
            if not {each.name.casefold(), each.name.partition(".")[0].casefold()} & others
        ]
        return own if len(own) < len(entries) else [source]

    def _mount_code(self, folder: Path, extras: Iterable[Path]) -> str:
        """File by file, since data, kits and anything else may lie beside the code, now or later."""
        if not folder.is_dir():
            raise InputError(f"task.import-path: there is no folder {folder}.")
        target = f"/mnt/code/{len(self._code)}/{folder.name}"
        inside = [extra for extra in extras if extra.is_relative_to(folder)]
        modules = [path for path in _modules(folder) if not any(map(path.is_relative_to, inside))]
        if len(modules) > MOST_MOUNTS:
            raise InputError(
                f"task.import-path: {folder} has over {MOST_MOUNTS} modules. Name a folder with the model's "
                "code alone, or share its packages whole with --with."
            )
        self._code |= {str(target / path.relative_to(folder)): path for path in (*modules, *inside)}
        return target


def _modules(folder: Path) -> Iterator[Path]:
    """What Python could import from here. A virtual environment is not the model's code."""
    for path in sorted(folder.iterdir()):
        if path.is_file() and path.suffix in CODE:
            yield path
        elif (
            path.is_dir()
            and path.name.isidentifier()
            and not (path.is_symlink() or (path / "pyvenv.cfg").exists())
        ):
            yield from _modules(path)
