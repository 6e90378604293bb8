"""Reads all the models among some files: those of a folder, of an upload or of an archive."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from fedcip_common.errors import InputError
from fedcip_tracer.suspect import limits
from fedcip_tracer.suspect.files import FORMATS, SHARD, Files, Kind, lacking, shards_of, sibling, sniff

_OTHER_FORMATS = (".h5", ".hdf5", ".msgpack", ".tflite", ".pb", ".ot", ".mlmodel", ".engine", ".7z", ".rar")
_REFERRING = (".pkl", ".onnx", ".json")


@dataclass
class Contents[T]:
    tensors: dict[str, T] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)
    """The files that hold the tensors, or would if they were sound."""
    unread: list[str] = field(default_factory=list)
    """What belongs with them and was not read, a sentence to each thing."""


def read_all[T](files: Files, read: Callable[[Kind, str, Files], Contents[T]]) -> Contents[T]:
    """A bad file does not keep the others from being read. Raises InputError if nothing but bad ones are."""
    result, refusals = Contents[T](), dict[str, InputError]()
    kinds = {name: sniff(path, name) for name, path in files.items()}
    # Raw data can look like anything, so the files that name it come first.
    for name in sorted(files, key=lambda name: not name.endswith(_REFERRING)):
        if name in result.used:
            continue
        try:
            if kinds[name] in ("json", "foreign", "other"):
                _require_no_model(kinds[name], name, files)
                continue
            result.used.add(name)
            found = read(kinds[name], name, files)
        except InputError as error:
            refusals[name] = error
            continue
        prefix = "" if found.tensors.keys().isdisjoint(result.tensors) else f"{SHARD.sub('', name)}."
        for key, tensor in found.tensors.items():
            add(result.tensors, prefix + key, tensor)
        result.used |= found.used
        result.unread += found.unread
        for part in found.used:
            refusals.pop(part, None)
    if refusals and not result.tensors:
        name, cause = next(iter(refusals.items()))
        raise cause if len(files) == 1 else InputError(f"of its file {name!a:.100}, {cause}")
    result.unread += [f"Its file {name!a:.100} was not read whole: {why}." for name, why in refusals.items()]
    result.unread = [*result.unread, *_missing_shards(files)][: limits.MAX_NOTES]
    return result


def add[T](tensors: dict[str, T], name: str, tensor: T) -> None:
    """Under a name of its own, so that no tensor hides another."""
    limits.require("the number of its tensors", len(tensors) + 1, limits.MAX_TENSORS)
    name = name[-limits.MAX_NAME :]
    while name in tensors:
        name = f"{name}.{len(tensors)}"
    tensors[name] = tensor


def _require_no_model(kind: Kind, name: str, files: Files) -> None:
    shards = shards_of(files[name]) if kind == "json" else []
    if missing := [shard for shard in shards if sibling(name, shard) not in files]:
        raise lacking(missing[0])
    if len(files) == 1 or kind == "foreign" or name.endswith((*_OTHER_FORMATS, ".safetensors")):
        is_empty = not files[name].stat().st_size
        raise InputError("it is empty" if is_empty else f"it is not a {FORMATS} file, nor an archive of one")


def _missing_shards(files: Files) -> Iterator[str]:
    shards = Counter((SHARD.sub("", name), int(found[1])) for name in files if (found := SHARD.search(name)))
    for (_, total), given in shards.items():
        if given < total:
            yield f"It is {given} of {total} shards. Give them all."
