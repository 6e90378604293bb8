"""A table's features and labels. Where a column's meaning is in doubt, the user is asked."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from fedcip_client.data.cells import GAPS, Cells
from fedcip_client.data.reading import Reading
from fedcip_common import tables
from fedcip_common.config.models import Column
from fedcip_common.errors import InputError
from fedcip_common.kit.preparation import Number
from fedcip_common.tables import Header, Table, folded
from fedcip_textwm.labels import spelling
from fedcip_textwm.reading import LABEL_NAMES, TEXT_NAMES

PLAIN_LABELS = ("label", "target")
"""The names that leave no doubt. A column `class` may well be a feature."""
FEW = 20
"""With more different whole numbers, labels may be quantities. With more words, a column may be names."""
MOST_CATEGORIES = 1000
_IDENTIFIER = re.compile(
    r"(.*[\W_])?(id|uuid|guid|index|mrn)|id[\W_].*|(patient|customer|subject|row|record|user)[\W_]?(id|no|nbr|number)"
)


@dataclass(frozen=True)
class Rows:
    table: Table
    features: pd.DataFrame
    """Each column is float64, with NaN for a gap, or else words."""
    label: str | None
    targets: pd.Series[float] | pd.Series[str] | None
    """Floats in a regression."""
    left_out: tuple[str, ...]


def has_documents(path: Path, reading: Reading) -> bool:
    """Whether it has a column of texts, which makes it no table of features."""
    if reading.preparation or reading.text_column or reading.model == "ngram":
        return not reading.preparation
    wanted = set(TEXT_NAMES) - {
        *_names(reading.ignore_columns + reading.category_columns),
        folded(reading.label_column),
    }
    if not (
        header := tables.find_header(
            path, reading.encoding, lambda names: len(names) > 1 and wanted & set(names)
        )
    ):
        return False
    name = next(each for each in header.names if each in wanted)
    table = tables.read_table(path, header._replace(names=_once(header.names)), reading.encoding, texts=name)
    return not Cells(table, [], None).are_numbers(name)


def read_rows(path: Path, reading: Reading) -> Rows:
    return rows_of(tables.read_table(path, _header(path, reading, True), reading.encoding), reading)


def read_unlabelled_table(path: Path, reading: Reading) -> Table:
    return tables.read_table(path, _header(path, reading, False), reading.encoding)


def rows_of(table: Table, reading: Reading, needs_labels: bool = True) -> Rows:
    names = [*map(str, table.cells.columns)]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{table.source}: each column needs its own name, and {twice[0]!r} is there twice.")
    if table.cells.empty:
        raise InputError(f"{table.source} has no rows below its header.")
    label = _label(table, names, reading) if needs_labels else None
    wanted = _features(table, [name for name in names if name != label], reading)
    cells = Cells(table, [*wanted, *filter(None, [label])], reading.decimal)
    features = {
        name: cells.numbers(name)
        if (cells.are_numbers(name) if is_number is None else is_number)
        else cells.words(name)
        for name, is_number in wanted.items()
    }
    frame = pd.DataFrame(features, table.cells.index, copy=False)
    for name in wanted:
        _check_column(table, frame[name], is_settled=wanted[name] is not None)
    left_out = (
        *(name for name in names if name not in wanted and name != label),
        *["those with no name"] * ("" in table.header.names[: table.header.names.index(names[-1])]),
    )
    return Rows(table, frame, label, _targets(table, cells, label, reading) if label else None, left_out)


def _header(path: Path, reading: Reading, needs_labels: bool) -> Header:
    known = {each.name for each in reading.preparation.columns} if reading.preparation else set()
    first = tables.first_row(path, reading.encoding)
    if first and isinstance(reading.label_column, int) and path.suffix.lower() not in tables.PARQUET:
        header = tables.numbered(first)
        if not needs_labels and len(header.names) == len(known):  # The rows have the features alone.
            return header._replace(names=sorted(known, key=int))
        return header
    wanted = known | {*_labels(reading), *LABEL_NAMES}

    def fits(names: list[str]) -> bool:
        """A title may have such a word too, but is narrower than the rows."""
        return (
            bool(wanted & set(names)) and len(names) >= min(len(first.names), len(known) or 2)
            if first
            else bool(known & set(names))
        )

    found = tables.find_header(path, reading.encoding, fits) or first
    if not found:
        raise InputError(f"{path} is no table with commas, semicolons, tabs or bars between its columns.")
    return found


def _labels(reading: Reading) -> list[str]:
    """The names that the label column may have, the likeliest first."""
    if reading.label_column:
        return [folded(reading.label_column)]
    if not (known := reading.preparation):
        return list(PLAIN_LABELS)
    features = {each.name for each in known.columns}
    return [
        name
        for name in ([known.label, *PLAIN_LABELS] if known.label else LABEL_NAMES)
        if name not in features
    ]


def _label(table: Table, names: list[str], reading: Reading) -> str:
    if found := next((name for name in _labels(reading) if name in names), None):
        return found
    cause = f"has no column {reading.label_column!r}" if reading.label_column else "has no column `label`"
    raise InputError(
        f"{table.source} {cause}. Set task.label-column to one of {_some(names)}. If the file has no header, "
        "set it to the column's number, from 1 and without quotes."
    )


def _features(table: Table, names: list[str], reading: Reading) -> dict[str, bool | None]:
    """For each, whether it holds numbers. None if that is for its cells to show."""
    if known := reading.preparation:
        if missing := [each.name for each in known.columns if each.name not in names]:
            raise InputError(f"{table.source} lacks the federation's columns {_some(missing)}.")
        return {each.name: isinstance(each, Number) for each in known.columns}
    settings = {
        "ignore": reading.ignore_columns,
        "category": reading.category_columns,
        "number": reading.number_columns,
    }
    for setting, given in settings.items():
        if unknown := [name for name in _names(given) if name and name not in names]:
            raise InputError(
                f"task.{setting}-columns: {table.source} has no feature {unknown[0]!r}. It has "
                f"{_some(names)}."
            )
    kinds = dict.fromkeys(_names(reading.category_columns), False) | dict.fromkeys(
        _names(reading.number_columns), True
    )
    if not (
        features := {name: kinds.get(name) for name in names if name not in _names(reading.ignore_columns)}
    ):
        raise InputError(f"{table.source} has no column but its labels.")
    return features


def _check_column(table: Table, column: pd.Series[float] | pd.Series[str], is_settled: bool) -> None:
    is_number, name = column.dtype.kind == "f", str(column.name)
    if is_settled:
        return
    if is_number:
        counts = name == table.cells.columns[0] and len(column) > FEW and column.iloc[0] in (0, 1)
        is_doubtful = _IDENTIFIER.fullmatch(name) or (counts and (np.diff(column) == 1).all())
    else:
        is_doubtful = _IDENTIFIER.fullmatch(name) or column.nunique() > min(
            max(FEW, len(column) / 4), MOST_CATEGORIES / 5
        )
    if is_doubtful:
        raise InputError(
            f"{table.source}: the column {name!r} has {column.nunique():,} different values, and looks like "
            "an id"
            f"{'' if is_number else ', a name or a date'}. Put it in task.ignore-columns or, if the model "
            "should use it, "
            f"in task.{'number' if is_number else 'category'}-columns."
        )


def _targets(table: Table, cells: Cells, name: str, reading: Reading) -> pd.Series[float] | pd.Series[str]:
    written = table.cells[name].astype(str).fillna("").str.strip()
    gaps = [each for each in GAPS if each not in map(spelling, reading.labels)]
    if (is_gap := written.str.lower().isin(gaps)).any():
        value, row = written[is_gap].iloc[0], is_gap.idxmax()
        advice = f", or list {value!r} in task.labels if it is a class" * bool(value)
        raise InputError(f"{table.where(row)}: this row has no label. Label it or remove it{advice}.")
    if reading.objective == "regression":
        if (is_gap := pd.Series(np.isnan(values := cells.numbers(name)), written.index)).any():
            raise InputError(f"{table.where(is_gap.idxmax())}: this row has no label. Label it or remove it.")
        return pd.Series(values, written.index)
    if (
        not (reading.objective or reading.labels)
        and cells.are_numbers(name)
        and _may_be_quantities(distinct := np.unique(cells.numbers(name)), len(written))
    ):
        raise InputError(
            f"{table.source}: {name} has {distinct.size:,} different numbers, from {distinct[0]:g} to "
            f"{distinct[-1]:g}. "
            'Set task.objective to "regression" if they are quantities, or else to "classification".'
        )
    return written


def _may_be_quantities(distinct: np.ndarray, rows: int) -> bool:
    is_numbering = distinct[0] in (0, 1) and (np.diff(distinct) == 1).all() and rows >= 5 * distinct.size
    return bool((distinct % 1).any() or (distinct.size > FEW and not is_numbering))


def _names(columns: Iterable[Column]) -> list[str]:
    return [*map(folded, columns)]


def _once(names: list[str]) -> list[str]:
    return [
        name if name not in names[:index] or not name else f"{name} {index}"
        for index, name in enumerate(names)
    ]


def _some(names: list[str]) -> str:
    return ", ".join(f"{name!r:.40}" for name in names[:40]) + (" and more" if len(names) > 40 else "")
