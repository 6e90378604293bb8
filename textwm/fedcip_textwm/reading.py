"""Reading labelled documents as people save them: a table, JSON Lines, or a folder for each class."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from fedcip_common import tables
from fedcip_common.errors import InputError
from fedcip_common.files import visible
from fedcip_textwm.documents import Documents

MAX_CHARACTERS = tables.MOST_CHARACTERS
"""The longest document."""
TEXT_NAMES = ("text", "review", "message", "sentence", "document", "content", "body")
LABEL_NAMES = ("label", "class", "category", "sentiment", "target", "spam")

Rows = Iterator[tuple[str, str]]


@dataclass(frozen=True)
class _Columns:
    """The names that each column may have. The first outranks the others."""

    text: Sequence[str]
    label: Sequence[str]
    needs_labels: bool = True
    encoding: str | None = None

    def find(self, header: Iterable[str], where: str) -> tuple[int, int] | None:
        header = [*map(tables.folded, header)]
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
                    f"Rename the others, or choose one with --{role}-column or task.{role}-column."
                )
        return found[0][0], found[1][0]

    def __str__(self) -> str:
        names = " and ".join(map(repr, dict.fromkeys([self.text[0], self.label[0]])))
        return (
            names
            + " (give others with --text-column and --label-column, or with those keys of [task])"
            * self.needs_labels
        )


def read(
    path: str | Path,
    *,
    text_column: str | int | None = None,
    label_column: str | int | None = None,
    encoding: str | None = None,
) -> Documents:
    """The texts and labels in a file, which may be gzipped, or in a folder. Labels are strings.

    In a file with no header, give both columns by their numbers, from 1.
    """
    path = Path(path)
    try:
        tables.check_encoding(encoding)
    except ValueError as error:
        raise InputError(str(error)) from None
    columns = _Columns(
        (tables.folded(text_column),) if text_column else TEXT_NAMES,
        (tables.folded(label_column),) if label_column else LABEL_NAMES,
        encoding=encoding,
    )
    documents = Documents([], [])
    for text, label in _folders(path, encoding) if path.is_dir() else _file(path, columns):
        if len(text) > MAX_CHARACTERS:
            raise InputError(f"{path}: a document is over the limit of {MAX_CHARACTERS:,} characters.")
        documents.texts.append(text.strip())
        documents.labels.append(label.strip())
    if not documents.texts:
        raise InputError(f"{path} holds no documents.")
    return documents


def read_columns(
    path: Path, first: Sequence[str], second: Sequence[str], encoding: str | None = None
) -> Rows:
    """Two columns of a file, each known by any of some names. Cells may be blank."""
    return ((a.strip(), b.strip()) for a, b in _file(path, _Columns(first, second, False, encoding)))


def is_json(path: Path, encoding: str | None) -> bool:
    if path.suffix.lower() in tables.PARQUET:
        return False
    with tables.opened(path, encoding) as file:
        head = "".join(islice(file, tables.HEADER_LINES))
    return head.lstrip().startswith("{") or bool({".jsonl", ".json"} & set(path.suffixes))


def _file(path: Path, columns: _Columns) -> Rows:
    if not is_json(path, columns.encoding):
        yield from _table(path, columns)
        return
    with tables.opened(path, columns.encoding) as file:
        yield from _json_lines(path, file, columns)


def _table(path: Path, columns: _Columns) -> Rows:
    header = _header(path, columns)
    if not (header and (found := columns.find(header.names, str(path)))):
        raise InputError(f"{path}: none of the first {tables.HEADER_LINES} lines is a header with {columns}.")
    text, label = (header.names[index] for index in found)
    table = tables.read_table(path, header, columns.encoding, texts=text)
    texts, labels = (table.cells[name].astype(str).fillna("") for name in (text, label))
    if columns.needs_labels and (is_blank := labels.str.strip() == "").any():
        raise InputError(f"{table.where(is_blank.idxmax())}: this row lacks its text or its label.")
    return zip(texts.tolist(), labels.tolist(), strict=True)


def _header(path: Path, columns: _Columns) -> tables.Header | None:
    if not (columns.text[0].isdecimal() and columns.label[0].isdecimal()):
        return tables.find_header(path, columns.encoding, lambda names: columns.find(names, str(path)))
    if not (first := tables.first_row(path, columns.encoding)):
        return None
    if known := set(first.names) & set(TEXT_NAMES) and set(first.names) & set(LABEL_NAMES):
        raise InputError(f"{path} has a header, with {min(known)!r} in it. Give the columns by their names.")
    return tables.numbered(first)


def _json_lines(path: Path, lines: Iterable[str], columns: _Columns) -> Rows:
    for number, line in enumerate(lines, 1):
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


def _folders(path: Path, encoding: str | None) -> Rows:
    folders = [entry for entry in visible(path) if entry.is_dir()]
    if not folders:
        raise InputError(f"{path} must hold a folder for each class, with a file for each document.")
    for folder in folders:
        for entry in visible(folder):
            if entry.is_dir():
                raise InputError(f"{entry} is a folder inside a class. Name the folder above the classes.")
            with tables.opened(entry, encoding) as file:
                yield file.read(MAX_CHARACTERS + 1), folder.name
