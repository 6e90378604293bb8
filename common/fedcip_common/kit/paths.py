"""Where the owner's data and code lie. No kit says so, since kits are sent to other hosts.

The paths are kept in the folder that `fedcip init` made, and a kit uses them for as long as it lies there.
"""

from pathlib import Path
from typing import Literal, Self

from fedcip_common.config.models import BUILT_IN_DATA, OWN_NAME, LocalSettings, Sources
from fedcip_common.files import write_durably
from fedcip_common.kit.kits import SECRETS_FILE
from fedcip_common.schema import Schema

PATHS_FILE = "paths.json"


class Paths(Schema):
    format: Literal["fedcip-paths/1"] = "fedcip-paths/1"
    terms: bytes
    dataset: str = ""
    data_dir: str | None = None
    import_path: tuple[str, ...] = ()

    @classmethod
    def of(cls, terms: bytes, task: Sources) -> Self:
        return cls(
            terms=terms, dataset=task.dataset, data_dir=task.data_dir, import_path=tuple(task.import_path)
        )

    def write(self, federation: Path) -> None:
        write_durably(federation / PATHS_FILE, self.model_dump_json(indent=1).encode())

    def filled_in(self, settings: LocalSettings, name: str) -> LocalSettings:
        """What a member has set itself stays."""
        paths = {
            "dataset": settings.dataset or self.dataset.replace(OWN_NAME, name),
            "data_dir": settings.data_dir or (self.data_dir and self.data_dir.replace(OWN_NAME, name)),
            "import_path": list(dict.fromkeys([*settings.import_path, *self.import_path])),
        }
        return settings.model_copy(update=paths)


def paths_in(federation: Path, kit: Path, terms: bytes) -> Paths:
    """They say what code is run. So another user's file, above a kit that has been moved, does not count."""
    path = federation / PATHS_FILE
    try:
        is_own = path.stat().st_uid == (kit / SECRETS_FILE).stat().st_uid
        if is_own and (paths := Paths.model_validate_json(path.read_bytes())).terms == terms:
            return paths
    except OSError, ValueError:
        pass
    return Paths(terms=terms)


def without_paths(settings: LocalSettings) -> LocalSettings:
    dataset = settings.dataset if settings.dataset in BUILT_IN_DATA else ""
    return settings.model_copy(update={"dataset": dataset, "data_dir": None, "import_path": []})
