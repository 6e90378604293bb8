"""What a table's cells say: numbers, in either way of writing them, gaps, or words."""

import re
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedcip_common.errors import InputError
from fedcip_common.tables import Table
from fedcip_textwm.labels import spelling

GAPS = ("", "na", "n/a", "#n/a", "nan", "<na>", "null", "?")
_NO_NUMBER = (*GAPS, "none", "-", ".", "unknown", "missing")
_TRUTH = {"true": "1", "false": "0"}
_THOUSANDS = r"[+-]?[1-9]\d{0,2}(?:{mark}\d{3})+"
_NUMBERLIKE = r"[^\w\s]{0,2}\s?\d[\d.,'\s]*[^\w\s]?"
"""Also with a currency, a percent sign or a `<`."""
_SPACED = "(\\d)[ '\xa0\N{NARROW NO-BREAK SPACE}](\\d{3})"
SAMPLE = 2000
"""Of this many rows, the kind of a column is judged."""

Numbers = NDArray[np.float64]


class Cells:
    def __init__(self, table: Table, columns: list[str], decimal: str | None) -> None:
        """The decimal mark is judged from `columns`, unless it is given."""
        self._table, self._columns, self._given = table, columns, decimal

    def are_numbers(self, name: str) -> bool:
        """Most of those that are no gap. A column of gaps alone counts too."""
        if (column := self._table.cells[name]).dtype.kind in "iuf":
            return True
        if _floats(column.iloc[:SAMPLE]) is not None:
            return True
        filled = _plain(column).loc[lambda each: ~each.isin(_NO_NUMBER)]
        some = filled.iloc[:: 1 + len(filled) // SAMPLE].replace(_TRUTH)
        is_number = (
            some.str.fullmatch(_NUMBERLIKE)
            | pd.to_numeric(some.str.replace(",", "."), errors="coerce").notna()
        )
        return bool(2 * is_number.sum() >= len(some))

    def numbers(self, name: str) -> Numbers:
        """NaN for a gap. Raises InputError for a cell that is no number, or could be two."""
        if (column := self._table.cells[name]).dtype.kind in "iuf":
            values, is_gap = column.to_numpy(np.float64, na_value=np.nan), column.isna()
        elif (quick := _floats(column)) is not None and self._decimal == "." and np.isfinite(quick).all():
            return quick
        else:
            is_gap = (plain := _plain(column)).isin(_NO_NUMBER)
            written = self._with_a_point(name, plain.replace(_TRUTH).mask(is_gap, "nan"))
            quick = _floats(written)
            values = (
                np.asarray(pd.to_numeric(written, errors="coerce"), np.float64) if quick is None else quick
            )
        if (is_bad := ~is_gap & ~np.isfinite(values)).any():
            raise InputError(
                f"{self._quote(name, is_bad)}, and the column should hold numbers, with no unit and one "
                "kind of decimal mark. Mend the cell, or put the column in task.category-columns or "
                "task.ignore-columns."
            )
        return values

    def words(self, name: str) -> pd.Series[str]:
        """As they are compared, and blank for a gap."""
        column = self._table.cells[name].astype(str).fillna("")
        codes, distinct = pd.factorize(column)
        spelt = np.array([word if (word := spelling(each)) not in GAPS else "" for each in distinct], object)
        return pd.Series(spelt[codes], column.index, str)

    def _with_a_point(self, name: str, cells: pd.Series[str]) -> pd.Series[str]:
        cells = cells.str.replace("\N{MINUS SIGN}", "-").str.replace(_SPACED, r"\1\2", regex=True)
        if not (decimal := self._decimal):
            if (is_doubtful := cells.str.contains("[.,]")).any():
                raise InputError(
                    f"{self._quote(name, is_doubtful)}, whose mark may be a decimal one or may separate "
                    "thousands. "
                    'Set task.decimal to "." or ",".'
                )
            return cells
        other = "." if decimal == "," else ","
        has_other = cells.str.contains(other, regex=False)
        is_grouped = (
            cells[has_other]
            .str.fullmatch(rf"{_grouped(other)}(?:\{decimal}\d*)?")
            .reindex(cells.index, fill_value=True)
        )
        return cells.str.replace(other, "").str.replace(decimal, ".").where(is_grouped, "")

    @cached_property
    def _decimal(self) -> str | None:
        """None if no cell shows it, as when all that have a mark are like 1.250."""
        texts = [
            column for name in self._columns if (column := self._table.cells[name]).dtype.kind not in "iuf"
        ]
        for rows in (slice(SAMPLE), slice(SAMPLE, None)) if not self._given else ():
            for column in texts:
                for mark in ".,":
                    marked = (
                        column.iloc[rows]
                        .loc[lambda each, mark=mark: each.str.contains(mark, regex=False)]
                        .str.strip()
                    )
                    decimals = marked[marked.str.fullmatch(rf"[+-]?[\d.,]*\{mark}\d+(?:[eE][+-]?\d+)?")]
                    if not decimals.str.fullmatch(_grouped(mark)).all():
                        return mark
        return self._given or (
            "." if self._table.header.delimiter != ";" and not any(map(_is_doubtful, texts)) else None
        )

    def _quote(self, name: str, is_meant: pd.Series[bool]) -> str:
        row = is_meant.idxmax()
        return f"{self._table.where(row)}: {name} is {str(self._table.cells.at[row, name]).strip()!r:.60}"


def _grouped(mark: str) -> str:
    return _THOUSANDS.replace("{mark}", re.escape(mark))


def _is_doubtful(column: pd.Series[str]) -> bool:
    """Whoever writes 1.250 as a decimal would not write 950 without any."""
    is_grouped = column.str.fullmatch(_grouped(",")).any()
    return bool(
        is_grouped
        or (column.str.fullmatch(_grouped(".")) & column.str.endswith("0")).any() & column.str.isdigit().any()
    )


def _plain(column: pd.Series[str]) -> pd.Series[str]:
    return column.str.strip().str.lower()


def _floats(column: pd.Series[str]) -> Numbers | None:
    try:
        return np.asarray(column.astype("float64[pyarrow]").to_numpy(np.float64, na_value=np.nan), np.float64)
    except ValueError:
        return None
