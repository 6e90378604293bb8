"""Suspects on the service's disk. Each has a folder of numbered files, so no name of a user's is a path."""

import errno
from dataclasses import dataclass
from pathlib import Path

from fedcip_common.errors import InputError
from fedcip_common.files import flush_folder
from fedcip_tracer.suspect import Suspect, load_suspect


@dataclass(frozen=True)
class Upload:
    """One file, or the shards of one model."""

    name: str
    folder: Path

    @property
    def parts(self) -> list[Path]:
        return sorted(self.folder.iterdir())

    @property
    def size(self) -> int:
        return sum(part.stat().st_size for part in self.parts)

    def load(self) -> Suspect:
        parts = self.parts
        return load_suspect(parts[0] if len(parts) == 1 else self.folder, self.name)


class Shelf:
    """The files of all cases, by digest. Nothing is ever taken off it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(0o700, exist_ok=True)

    def keep(self, upload: Upload, sha256: str) -> None:
        """When this returns, the suspect is on disk. A single file that is here already is replaced."""
        parts, home = upload.parts, self._folder / sha256
        for path in (*parts, upload.folder):
            flush_folder(path)
        try:
            upload.folder.rename(home)
        except OSError as error:
            if error.errno != errno.ENOTEMPTY:
                raise
            if len(parts) == 1:
                parts[0].replace(home / parts[0].name)
                flush_folder(home)
        flush_folder(self._folder)

    def load(self, sha256: str) -> Suspect:
        suspect = Upload(sha256, self._folder / sha256).load()
        if suspect.sha256 != sha256:
            raise InputError(f"The stored file {sha256} has changed.")
        return suspect
