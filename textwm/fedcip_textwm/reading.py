"""Reading labelled documents as people save them: a table, JSON Lines, or a folder for each class."""

import csv
import gzip
import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from fedcip_common.errors import InputError
from fedcip_textwm.documents import Documents

MAX_CHARACTERS = 2**24
"""The longest document."""
HEADER_LINES = 20
"""How far down the header may be, below a title or notes."""
TEXT_NAMES = ("text", "review", "message", "sentence", "document", "content", "body")
LABEL_NAMES = ("label", "class", "category", "sentiment", "target", "spam")

Rows = Iterator[tuple[str, str]]


@dataclass(frozen=True)
class _Columns:
    """The names that each column may have. The first outranks the others."""

    text: Sequence[str]
    label: Sequence[str]
    needs_labels: bool = True

    def find(self, header: Iterable[str], where: str) -> tuple[int, int] | None:
        header = [name.strip().casefold() for name in header]
        found = []
        for names in (self.text, self.label):
            wanted = names[:1] if names[0] in header else names
            found.append([index for index, name in enumerate(header) if name in wanted])
        if not all(found):
            return None
        for role, indices in zip(("text", "label"), found, strict=True):
            if len(indices) > 1:
                raise InputError(
                    f"{where}: any of {[header[index] for index in indices]} could be the {role}. "
                    f"Rename the others, or choose one with --{role}-column."
                )
        return found[0][0], found[1][0]

    def __str__(self) -> str:
        names = " and ".join(map(repr, dict.fromkeys([self.text[0], self.label[0]])))
        return names + " (for other names: --text-column, --label-column)" * self.needs_labels


def read(path: str | Path, *, text_column: str | None = None, label_column: str | None = None) -> Documents:
    """The texts and labels in a file, which may be gzipped, or in a folder. Labels are strings."""
    path = Path(path)
    columns = _Columns(
        (text_column.strip().casefold(),) if text_column else TEXT_NAMES,
        (label_column.strip().casefold(),) if label_column else LABEL_NAMES,
    )
    documents = Documents([], [])
    for text, label in _folders(path) if path.is_dir() else _file(path, columns):
        if len(text) > MAX_CHARACTERS:
            raise InputError(f"{path}: a document is over the limit of {MAX_CHARACTERS:,} characters.")
        documents.texts.append(text.strip())
        documents.labels.append(label.strip())
    if not documents.texts:
        raise InputError(f"{path} holds no documents.")
    return documents


def read_columns(path: Path, first: Sequence[str], second: Sequence[str]) -> Rows:
    """Two columns of a file, each known by any of some names. Cells may be blank."""
    return ((a.strip(), b.strip()) for a, b in _file(path, _Columns(first, second, needs_labels=False)))


@contextmanager
def _open(path: Path) -> Iterator[TextIO]:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel, CSV UTF-8).") from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def _file(path: Path, columns: _Columns) -> Rows:
    with _open(path) as file:
        head = list(islice(file, HEADER_LINES))
        is_json = "".join(head).lstrip().startswith("{") or {".jsonl", ".json"} & set(path.suffixes)
        yield from (_json_lines if is_json else _table)(path, head, file, columns)


def _table(path: Path, head: list[str], rest: Iterable[str], columns: _Columns) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    above, delimiter, header, (text, label) = _header(path, head, columns)
    rows = csv.reader(chain(head[above:], rest), delimiter=delimiter, strict=True, skipinitialspace=True)
    line = above + 1
    try:
        for row in rows:
            if row != header and any(map(str.strip, row)):
                if any(map(str.strip, row[len(header) :])):
                    raise csv.Error(f"there are {len(row)} fields under a header of {len(header)}")
                if not columns.needs_labels:
                    row += [""] * (len(header) - len(row))
                elif len(row) <= max(text, label) or not row[label].strip():
                    raise InputError(f"{path}, line {line}: this row lacks its text or its label.")
                yield row[text], row[label]
            line = above + rows.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: {error}. A text with {delimiter!r}, a quote or a line break must stand "
            "in double quotes, with its own quotes doubled."
        ) from error


def _header(path: Path, head: list[str], columns: _Columns) -> tuple[int, str, list[str], tuple[int, int]]:
    """The header's line number, delimiter and names, and where the text and the label are."""
    for number, line in enumerate(head, 1):
        for delimiter in ",;\t|":
            names = next(csv.reader([line[:MAX_CHARACTERS]], delimiter=delimiter, skipinitialspace=True), [])
            if found := columns.find(names, f"{path}, line {number}"):
                while not names[-1].strip():  # Blank columns must not hide a text that spilled into them.
                    names.pop()
                return number, delimiter, names, found
    raise InputError(f"{path}: none of the first {HEADER_LINES} lines is a header with {columns}.")


def _json_lines(path: Path, head: list[str], rest: Iterable[str], columns: _Columns) -> Rows:
    for number, line in enumerate(chain(head, rest), 1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{where}: not JSON Lines, which has one whole object a line.") from error
        if not isinstance(record, dict) or not (found := columns.find(record, where)):
            raise InputError(f"{where}: expected one object a line, with {columns}.")
        text, label = (list(record.values())[index] for index in found)
        if not isinstance(text, str):
            raise InputError(f"{where}: the text is not a string.")
        if not isinstance(label, str | int | float) or label != label or not str(label).strip():
            raise InputError(f"{where}: the label must be one word or number.")
        yield text.replace("\r\n", "\n"), str(label)


def _folders(path: Path) -> Rows:
    folders = [entry for entry in _visible(path) if entry.is_dir()]
    if not folders:
        raise InputError(f"{path} must hold a folder for each class, with a file for each document.")
    for folder in folders:
        for entry in _visible(folder):
            if entry.is_dir():
                raise InputError(f"{entry} is a folder inside a class. Name the folder above the classes.")
            with _open(entry) as file:
                yield file.read(MAX_CHARACTERS + 1), folder.name


def _visible(folder: Path) -> list[Path]:
    litter = ("__MACOSX", "Thumbs.db", "desktop.ini")
    return sorted(entry for entry in folder.iterdir() if entry.name[0] != "." and entry.name not in litter)
