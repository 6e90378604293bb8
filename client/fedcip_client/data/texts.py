"""Finds and reads a text data set."""

from pathlib import Path

from fedcip_common.errors import InputError
from fedcip_textwm.documents import Documents, checked
from fedcip_textwm.reading import read

SUFFIXES = {".csv", ".tsv", ".txt", ".jsonl", ".json"}


def holds_text(path: Path) -> bool:
    """Whether `path` is what `read_parts` takes. Class folders are judged by their first file."""
    path = _part(path, "train") or path
    if path.is_dir():
        path = next(path.glob("[!._]*/[!.]*"), path)
    return _is_text_file(path)


def read_parts(path: Path) -> tuple[Documents, Documents]:
    """The training and test documents. Without a part named `test`, every tenth document is held out."""
    train, test = _part(path, "train"), _part(path, "test")
    documents = checked(*read(train or path))
    if train and test:
        return documents, checked(*read(test))
    held_out = Documents(documents.texts[9::10], documents.labels[9::10])
    del documents.texts[9::10], documents.labels[9::10]
    return documents, held_out


def _part(folder: Path, name: str) -> Path | None:
    """A folder's `train` or `test`: class folders, or a file such as train.csv.gz."""
    if (folder / name).is_dir():
        return folder / name
    found = sorted(filter(_is_text_file, folder.glob(f"{name}.*")))
    if len(found) > 1:
        raise InputError(f"{folder} holds both {found[0].name} and {found[1].name}. Keep one of them there.")
    return found[0] if found else None


def _is_text_file(path: Path) -> bool:
    return path.is_file() and Path(path.name.lower().removesuffix(".gz")).suffix in SUFFIXES
