"""Reads a CSV file of numbers with a column of labels, as spreadsheets save it."""

import csv
import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from fedcip_common.errors import InputError
from fedcip_common.layout import Floats
from fedcip_textwm.labels import spelling
from fedcip_textwm.reading import HEADER_LINES, LABEL_NAMES, TEXT_NAMES

SUFFIXES = (".csv", ".tsv")


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    names: list[str]


@dataclass(frozen=True)
class Table:
    columns: tuple[str, ...]
    x: Floats
    labels: list[str]


def find_header(path: Path) -> Header | None:
    """None unless this is a table with labels and no column of text."""
    if path.suffix.lower() not in SUFFIXES or not path.is_file():
        return None
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(islice(file, HEADER_LINES), 1):
            for delimiter in ",;\t|":
                names = [
                    name.strip().casefold()
                    for name in next(csv.reader([line[:100_000]], delimiter=delimiter), [])
                ]
                if len(list(filter(None, names))) > 1 and set(names) & set(LABEL_NAMES):
                    return None if set(names) & set(TEXT_NAMES) else Header(number, delimiter, names)
    return None


def read_table(path: Path, header: Header) -> Table:
    """Columns without a name, such as a saved index, are left out."""
    names = header.names
    labelled = ["label"] if "label" in names else [name for name in names if name in LABEL_NAMES]
    columns = [name for name in names if name and name != labelled[0]]
    if len(labelled) > 1 or len(set(columns)) < len(columns) or names.count(labelled[0]) > 1:
        raise InputError(
            f"{path}, line {header.line}: each column needs its own name, and one must be `label`."
        )
    label, features = names.index(labelled[0]), [names.index(name) for name in columns]
    rows = _rows(path, header, max(label, *features) + 1)
    cells = [[row[index] for index in features] for row in rows.values()]
    commas = [cell for row in cells for cell in row if "," in cell]
    if any(not re.fullmatch(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?", cell) for cell in commas):
        cells = [[cell.translate({ord(","): ".", ord("."): ","}) for cell in row] for row in cells]

    x = np.empty((len(rows), len(columns)), np.float32)
    for values, numbers, (line, row) in zip(x, cells, rows.items(), strict=True):
        try:
            values[:] = numbers
        except ValueError:
            values[:] = list(map(_number, numbers))
        if not row[label]:
            raise InputError(f"{path}, line {line}: this row has no label.")
        if not np.isfinite(values).all():
            column = features[np.isfinite(values).argmin()]
            raise InputError(
                f"{path}, line {line}: {names[column]} is {row[column]!r}. Every column but the labels "
                "must hold numbers, with one kind of decimal mark and no thousands separator."
            )
    return Table(tuple(columns), x, [spelling(row[label]) for row in rows.values()])


def _rows(path: Path, header: Header, width: int) -> dict[int, list[str]]:
    rows = {}
    try:
        with path.open(encoding="utf-8-sig") as file:
            reader = csv.reader(
                islice(file, header.line, None), delimiter=header.delimiter, skipinitialspace=True
            )
            for fields in reader:
                row, line = [field.strip() for field in fields], header.line + reader.line_num
                if any(row) and [field.casefold() for field in row] != header.names:
                    if len(row) < width or any(row[width:]):
                        raise InputError(f"{path}, line {line}: there are {len(row)} fields, not {width}.")
                    rows[line] = row
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path} is not CSV in UTF-8: {error}.") from error
    if not rows:
        raise InputError(f"{path} has no rows below its header.")
    return rows


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return float("nan")
