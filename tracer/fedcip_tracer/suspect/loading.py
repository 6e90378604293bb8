"""Loads a suspect: a model file of unknown origin, in whatever format it turned up.

Safetensors files are mapped in place. Every other format is read by a short-lived process with capped memory
and time, since no check of a pickle or a protobuf can bound what parsing it costs.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fedcip_common.errors import InputError
from fedcip_tracer.suspect import confined, limits, safetensors_file
from fedcip_tracer.suspect.conventions import plain_weights
from fedcip_tracer.suspect.files import find_parts, left_out, sniff
from fedcip_tracer.suspect.stored import Stored


@dataclass(frozen=True)
class Suspect:
    name: str
    sha256: str
    """Of the file. For a suspect in several files, of their digests in hex: sorted, and one to a line."""
    tensors: Mapping[str, Stored] = field(repr=False)
    unread: Sequence[str] = ()
    """What belongs with it and was not read, a sentence to each thing."""


def load_suspect(path: Path, name: str | None = None) -> Suspect:
    """Load a file, a shard index or a folder of shards. Raises InputError if it is no model."""
    name = name or path.absolute().name
    try:
        files = find_parts(path)
        tensors: dict[str, Stored] = {}
        for part in list(files):
            kind = sniff(part)
            if kind == "safetensors":
                found = safetensors_file.read(part)
            else:
                found, external = confined.read(part, kind)
                files += external
            tensors |= {f"{part.name}.{key}" if key in tensors else key: found[key] for key in found}
            limits.require("the number of its tensors", len(tensors), limits.MAX_TENSORS)
        if not tensors:
            raise InputError("it holds no tensors")
        return Suspect(name, digest_of(files), plain_weights(tensors), list(left_out(path, name, files)))
    except OSError as error:
        if error.filename is None:  # Such as a full disk, which is no fault of the suspect's.
            raise
        raise InputError(f"Cannot read the suspect {name}: {error.strerror}.") from error
    except InputError as error:
        raise InputError(f"Cannot use the suspect {name}: {error}.") from error


def digest_of(files: list[Path]) -> str:
    digests = []
    for path in files:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    if len(digests) == 1:
        return digests[0]
    return hashlib.sha256("".join(f"{digest}\n" for digest in sorted(digests)).encode()).hexdigest()
