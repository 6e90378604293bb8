"""Reads a CSV file of numbers with a column of labels, as spreadsheets save it."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from fedcip_common.errors import InputError
from fedcip_common.model.layout import Floats
from fedcip_textwm.labels import spelling
from fedcip_textwm.reading import HEADER_LINES, LABEL_NAMES, TEXT_NAMES

SUFFIXES = (".csv", ".tsv")
_JOINT = "\0"
_SWAPPED_MARKS = str.maketrans(",.", ".,")


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    names: list[str]

    def is_repeated_in(self, row: list[str]) -> bool:
        return len(row) == len(self.names) and all(
            field.strip().casefold() == name for field, name in zip(row, self.names, strict=True)
        )


@dataclass(frozen=True)
class Table:
    columns: tuple[str, ...]
    x: Floats
    labels: list[str]


def find_header(path: Path, known: Sequence[str] = LABEL_NAMES) -> Header | None:
    """None unless this is a table with one of the `known` columns, and no column of text."""
    if path.suffix.lower() not in SUFFIXES or not path.is_file():
        return None
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(islice(file, HEADER_LINES), 1):
            for delimiter in ",;\t|":
                names = [
                    name.strip().casefold()
                    for name in next(csv.reader([line[:100_000]], delimiter=delimiter), [])
                ]
                if len(list(filter(None, names))) > 1 and set(names) & set(known):
                    return None if set(names) & set(TEXT_NAMES) else Header(number, delimiter, names)
    return None


def read_table(path: Path, header: Header) -> Table:
    """Columns without a name, such as a saved index, are left out."""
    names = header.names
    labelled = ["label"] if "label" in names else [name for name in names if name in LABEL_NAMES]
    columns = [name for name in names if name and name not in labelled]
    if len(labelled) > 1 or len(set(columns)) < len(columns) or names.count("label") > 1:
        raise InputError(
            f"{path}, line {header.line}: each column needs its own name, and one must be `label`."
        )
    label, features = ([names.index(name) for name in each] for each in (labelled, columns))
    lines, labels, rows = [], [], []
    for line, fields in _rows(path, header, max(label + features) + 1):
        lines.append(line)
        labels += [fields[index].strip() for index in label]
        rows.append(_JOINT.join([fields[index] for index in features]))  # Far less memory than a list's.
        if label and not labels[-1]:
            raise InputError(f"{path}, line {line}: this row has no label.")
    if not rows:
        raise InputError(f"{path} has no rows below its header.")
    commas = (cell.strip() for row in rows if "," in row for cell in row.split(_JOINT) if "," in cell)
    is_decimal = any(not re.fullmatch(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?", cell) for cell in commas)

    x = np.empty((len(rows), len(columns)), np.float32)
    for values, line, row in zip(x, lines, rows, strict=True):
        numbers = (row.translate(_SWAPPED_MARKS) if is_decimal else row).split(_JOINT, len(columns) - 1)
        try:
            values[:] = list(map(float, numbers))
        except ValueError:
            values[:] = list(map(_number, numbers))
        if not np.isfinite(values).all():
            column = int(np.isfinite(values).argmin())
            raise InputError(
                f"{path}, line {line}: {columns[column]} is {row.split(_JOINT)[column].strip()!r}. Every "
                "column but the labels must hold numbers, with one kind of decimal mark and no thousands "
                "separator."
            )
    return Table(tuple(columns), x, list(map(spelling, labels)))


def _rows(path: Path, header: Header, width: int) -> Iterator[tuple[int, list[str]]]:
    """With their line numbers, and without blank rows and repeats of the header."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            reader = csv.reader(
                islice(file, header.line, None), delimiter=header.delimiter, skipinitialspace=True
            )
            for row in reader:
                if not any(map(str.strip, row)) or header.is_repeated_in(row):
                    continue
                line = header.line + reader.line_num
                if len(row) < width or any(map(str.strip, row[width:])):
                    raise InputError(f"{path}, line {line}: there are {len(row)} fields, not {width}.")
                yield line, row
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path} is not CSV in UTF-8: {error}.") from error


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return float("nan")
