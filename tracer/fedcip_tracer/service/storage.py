"""Suspects on the service's disk. Each has a folder of numbered files, so no name of a user's is a path."""

from pathlib import Path
from shutil import rmtree
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Literal

from fedcip_common.errors import InputError
from fedcip_common.files import move_durably
from fedcip_common.schema import Schema
from fedcip_tracer.suspect.loading import Suspect, load
from fedcip_tracer.suspect.parts import Parts

NAMES_FILE = "names.json"


class Names(Schema):
    """Of the numbered files, as they refer to each other. Without it they are one file, or shards."""

    format: Literal["fedcip-stored-suspect/1"] = "fedcip-stored-suspect/1"
    names: tuple[str, ...]


class SuspectStore:
    """The files of all cases, by digest. None is ever removed."""

    def __init__(self, folder: Path, incoming: Path) -> None:
        self._folder, self._incoming, self._lock = folder, incoming, Lock()
        folder.mkdir(0o700, exist_ok=True)

    def keep(self, upload: Parts, sha256: str) -> None:
        """When this returns, the suspect is on disk. It takes the place of a damaged copy."""
        home = self._folder / sha256
        with self._lock, TemporaryDirectory(dir=self._incoming) as aside:
            try:
                self.load(sha256, upload.name)
            except InputError:
                (staging := Path(aside, "suspect")).mkdir(0o700)
                for number, path in enumerate(upload.files.values()):
                    (staging / f"{number:04}").hardlink_to(path)
                (staging / NAMES_FILE).write_text(Names(names=tuple(upload.files)).model_dump_json())
                rmtree(home, ignore_errors=True)
                move_durably(staging, home)

    def load(self, sha256: str, name: str) -> Suspect:
        paths, index = sorted(self._folder.glob(f"{sha256}/[0-9]*")), self._folder / sha256 / NAMES_FILE
        try:
            names = Names.model_validate_json(index.read_bytes()).names if index.exists() else map(str, paths)
            if (suspect := load(Parts(name, dict(zip(names, paths, strict=True))))).sha256 == sha256:
                return suspect
        except InputError, ValueError:
            pass
        raise InputError("The tracer's copy of it is missing or damaged. Add the file again, or withdraw it.")
