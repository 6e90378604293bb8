"""Loads a suspect: a model file of unknown origin, in whatever format it turned up.

Safetensors files are mapped in place. Every other format is read by a short-lived process with capped memory
and time, since no check of a pickle or a protobuf can bound what parsing it costs.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fedcip_common.errors import InputError
from fedcip_tracer.suspect import confined, safetensors_file
from fedcip_tracer.suspect.contents import Contents, read_all
from fedcip_tracer.suspect.conventions import plain_weights
from fedcip_tracer.suspect.files import FORMATS, Files, Kind, require_size
from fedcip_tracer.suspect.parts import Parts, blaming, on_disk
from fedcip_tracer.suspect.stored import Stored


@dataclass(frozen=True)
class Suspect:
    name: str
    sha256: str
    """Of the file or archive. For several model files, of their digests in hex: sorted, one to a line."""
    tensors: Mapping[str, Stored] = field(repr=False)
    unread: Sequence[str] = ()
    """What belongs with it and was not read, a sentence to each thing."""


def load_suspect(path: Path, name: str | None = None) -> Suspect:
    """Load a file or a folder. Raises InputError if it holds no model."""
    return load(*on_disk([(name or path.absolute().name, path)]))


def load_suspects(paths: Iterable[Path]) -> Iterator[Suspect]:
    """One for each set of files that belong together."""
    return map(load, on_disk((str(path), path) for path in paths))


def load(parts: Parts) -> Suspect:
    with blaming(parts.name):
        require_size(parts.files.values())
        contents = read_all(dict(sorted(parts.files.items())), _read)
        if not contents.tensors:
            raise InputError(f"it holds no tensors in any {FORMATS} file")
        digest = digest_of([parts.files[name] for name in contents.used])
        return Suspect(parts.name, digest, plain_weights(contents.tensors), contents.unread)


def _read(kind: Kind, name: str, files: Files) -> Contents[Stored]:
    if kind == "safetensors":
        return Contents(safetensors_file.read(files[name]))
    return confined.read(kind, name, files)


def digest_of(files: list[Path]) -> str:
    digests = []
    for path in files:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    if len(digests) == 1:
        return digests[0]
    return hashlib.sha256("".join(f"{digest}\n" for digest in sorted(digests)).encode()).hexdigest()
