"""Suspects on the service's disk. Each has a folder of numbered files, so no name of a user's is a path."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from shutil import rmtree
from threading import Lock

from fedcip_common.errors import InputError
from fedcip_common.files import move_durably
from fedcip_tracer.suspect.loading import Suspect, load_suspect

INDEX_FILE = "shards.index.json"


@dataclass(frozen=True)
class Upload:
    """One file, or the shards of one model."""

    name: str
    folder: Path

    @classmethod
    def gather(cls, name: str, folder: Path, parts: Sequence[Path]) -> Upload:
        """Move the parts into a new folder."""
        folder.mkdir(0o700)
        names = [part.rename(folder / f"{index:04}").name for index, part in enumerate(parts)]
        if len(names) > 1:
            (folder / INDEX_FILE).write_text(json.dumps({"weight_map": dict(enumerate(names))}))
        return cls(name, folder)

    @property
    def path(self) -> Path:
        index = self.folder / INDEX_FILE
        return index if index.exists() else self.folder / "0000"

    @property
    def size(self) -> int:
        return sum(part.stat().st_size for part in self.folder.glob("[0-9]*"))

    def load(self) -> Suspect:
        return load_suspect(self.path, self.name)


class SuspectStore:
    """The files of all cases, by digest. None is ever removed."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, Lock()
        folder.mkdir(0o700, exist_ok=True)

    def keep(self, upload: Upload, sha256: str) -> None:
        """When this returns, the suspect is on disk. It takes the place of a damaged copy."""
        home = self._folder / sha256
        with self._lock:
            try:
                self.load(sha256, upload.name)
            except InputError:
                rmtree(home, ignore_errors=True)
                move_durably(upload.folder, home)

    def load(self, sha256: str, name: str) -> Suspect:
        try:
            if (suspect := Upload(name, self._folder / sha256).load()).sha256 == sha256:
                return suspect
            cause = "Its content has changed."
        except InputError as error:
            cause = str(error)
        raise InputError(
            f"The stored file {sha256} is missing or damaged. {cause} Add it again or withdraw it, with "
            "`fedcip case`."
        )
