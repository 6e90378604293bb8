"""Which of the files and folders that an auditor gives belong together as one suspect."""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

from fedcip_common.errors import InputError
from fedcip_tracer.suspect import confined, limits
from fedcip_tracer.suspect.files import SHARD, beside, shards_of, sniff

_PAPERS = re.compile(
    r"(?i)(\b(readme|licen[sc]e|tokenizer|vocab|merges|trainer_state)[\w.]*"
    r"|(config|tokens|tokens_map)\.json|\.(md|py|jinja|gitattributes))$"
)
"""What comes with a published model."""


@dataclass(frozen=True)
class Parts:
    name: str
    files: dict[str, Path]


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Puts the suspect's name to whatever is wrong with it."""
    try:
        yield
    except OSError as error:
        if error.filename is None:  # Such as a full disk, which is no fault of the suspect's.
            raise
        raise InputError(f"Cannot read the suspect {name}: {error.strerror}.") from error
    except InputError as error:
        raise InputError(f"Cannot use the suspect {name}: {error}.") from error


def on_disk(given: Iterable[tuple[str, Path]]) -> list[Parts]:
    """Each path comes with its name. A folder is one suspect, and a file brings those that it names."""
    found = []
    for name, path in given:
        with blaming(name):
            if path.is_dir():
                found.append(Parts(name, _in_folder(path)))
            elif path.exists() and not path.is_file():
                raise InputError("it is not a regular file")
            else:
                found.append(with_named(name, path, partial(beside, path)))
    return joined(found)


def with_named(name: str, path: Path, locate: Callable[[str], Path | None]) -> Parts:
    """The file, with the shards or the external data that it names and that can be found."""
    kind, names = sniff(path), list[str]()
    if kind == "json":
        names = shards_of(path)
    elif kind == "onnx":
        with suppress(InputError):  # Reading it will say why.
            names = confined.external_data(path)
    limits.require("the number of its files", len(names), limits.MAX_FILES)
    named = {other: found for other in names if (found := locate(other))}
    return Parts(name, {posixpath.basename(name): path} | named)


def joined(found: Sequence[Parts]) -> list[Parts]:
    """Less the files that are part of another, and a model's papers. Numbered shards become one suspect."""
    wholes = [each for each in found if len(each.files) > 1]
    taken = {path for each in wholes for path in each.files.values()}
    groups: dict[object, Parts] = {}
    for number, each in enumerate(found):
        if len(each.files) == 1 and taken.issuperset(each.files.values()):
            continue
        key: object = SHARD.sub("", each.name)
        if key == each.name or (key in groups and each.files.keys() & groups[key].files.keys()):
            key = number
        groups.setdefault(key, Parts(each.name, {})).files.update(each.files)
    suspects = [
        Parts(counted(each.name, len(each.files)), each.files) if isinstance(key, str) else each
        for key, each in groups.items()
    ]
    return [each for each in suspects if not _is_paper(each)] or suspects


def counted(first: str, count: int) -> str:
    return f"{first} and {count - 1:,} more" if count > 1 else first


def _is_paper(parts: Parts) -> bool:
    if len(parts.files) != 1 or not _PAPERS.search(parts.name):
        return False
    (path,) = parts.files.values()
    kind = sniff(path)
    return kind in ("other", "foreign") or (kind == "json" and not shards_of(path))


def _in_folder(folder: Path) -> dict[str, Path]:
    paths = sorted(islice(_walk(folder), limits.MAX_FILES + 1))
    limits.require("the number of its files", len(paths), limits.MAX_FILES)
    # Hugging Face's cache is made of links. One to anything but a model could be to a secret.
    kept = (
        path for path in paths if not path.is_symlink() or sniff(path) not in ("other", "foreign", "json")
    )
    return {path.relative_to(folder).as_posix(): path for path in kept}


def _walk(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise error

    for parent, folders, names in folder.walk(on_error=refuse):
        folders[:] = [name for name in folders if name != ".git"]
        yield from (path for name in names if (path := parent / name).is_file())
