"""Reads a table as people save it, of numbers or of texts. What its cells mean is the caller's matter."""

import csv
import gzip
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO

from fedcip_common.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

HEADER_LINES = 20
"""How far down the header may be, below a title or notes."""
DELIMITERS = "\t;|,"
MOST_CHARACTERS = 2**24
"""In one cell."""
PARQUET = (".parquet", ".pq")
CHUNK_CELLS = 2**20
_PADDING = " \t\xa0\ufeff"


class Header(NamedTuple):
    above: int
    """How many lines come before it, or before the first row if there is no header."""
    delimiter: str
    names: list[str]
    """Without case or outer spaces. Without a header they are the columns' numbers, from 1."""
    is_written: bool = True


@dataclass(frozen=True)
class Table:
    source: object
    header: Header
    cells: pd.DataFrame
    """A column for each name. Rows keep their places in the file as their index. CSV gives only texts."""

    def line(self, row: Any) -> int:
        """Rows of several lines are counted as one, as in a spreadsheet."""
        return int(row) + self.header.above + 1

    def where(self, row: Any) -> str:
        return f"{self.source}, row {self.line(row)}"


def folded(name: object) -> str:
    """A saved index has no name."""
    return re.sub(r"^unnamed: \d+$", "", str(name).strip(_PADDING).casefold())


@contextmanager
def opened(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(
            path, "rt", encoding=encoding or "utf-8-sig"
        ) as file:
            yield file
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding or 'UTF-8'} text. Save it as CSV in UTF-8, or give its encoding, such "
            "as cp1252 or utf-16, as task.encoding or with --encoding."
        ) from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def check_encoding(name: str | None) -> str | None:
    try:
        "".encode(name or "utf-8")
    except LookupError:
        raise ValueError(f"{name!r} is no encoding. Usual ones are cp1252, latin-1 and utf-16.") from None
    return name


def find_header(path: Path, encoding: str | None, fits: Callable[[list[str]], object]) -> Header | None:
    """The first line whose names fit."""
    return next((each for each in _first_lines(path, encoding) if fits(each.names)), None)


def first_row(path: Path, encoding: str | None) -> Header | None:
    """The first line that is as wide as most are, with the delimiter that most lines agree on."""
    lines = [each for each in _first_lines(path, encoding) if len(each.names) > 1 and any(each.names)]
    shapes = Counter((each.delimiter, len(each.names)) for each in lines)
    usual = max(shapes, key=lambda shape: (shapes[shape], -DELIMITERS.index(shape[0])), default=None)
    alike = [each for each in lines if (each.delimiter, len(each.names)) == usual]
    return next((each for each in alike if sum(map(bool, each.names)) > 1), next(iter(alike), None))


def numbered(first: Header) -> Header:
    """For a file that has no header."""
    return first._replace(names=[str(number + 1) for number in range(len(first.names))], is_written=False)


def _first_lines(path: Path, encoding: str | None) -> Iterator[Header]:
    if path.suffix.lower() in PARQUET:
        import pyarrow.parquet

        with _parquet_errors(path):
            names = pyarrow.parquet.read_schema(path).empty_table().to_pandas().columns
        yield Header(0, ",", [*map(folded, names)])
        return
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
    with opened(path, encoding) as file:
        for above, line in enumerate(islice(file, HEADER_LINES)):
            for delimiter in DELIMITERS:
                names = next(
                    csv.reader(
                        [line[:MOST_CHARACTERS].lstrip("\ufeff")], delimiter=delimiter, skipinitialspace=True
                    ),
                    [],
                )
                yield Header(above, delimiter, [*map(folded, names)])


def read_table(path: Path, header: Header, encoding: str | None = None, texts: str | None = None) -> Table:
    """Without blank rows, repeats of the header, and columns that have no name.

    `texts` names a column of documents. Quotes are then read strictly, and a document that has spilled into
    the header's spare columns is put together again.
    """
    import pandas as pd

    if path.suffix.lower() in PARQUET:
        with _parquet_errors(path):
            return of_frame(pd.read_parquet(path), path)
    cells = None if texts else _regular_cells(path, header, encoding)
    cells = _without_litter(_any_cells(path, header, encoding) if cells is None else cells, header)
    table, named = Table(path, header, cells), [index for index, name in enumerate(header.names) if name]
    if not texts and (is_short := cells[named[-1]].isna()).any():
        row = is_short.idxmax()
        raise InputError(
            f"{table.where(row)}: {_misfit(int(cells.loc[[row]].count(axis=1).sum()), named[-1] + 1, header)}"
        )
    cells = cells.fillna("")
    for index in range(len(cells.columns) - 1, named[-1], -1):
        if (is_filled := cells[index].str.strip() != "").any():
            if header.names[named[-1]] != texts or index >= len(header.names):
                raise InputError(
                    f"{table.where(is_filled.idxmax())}: {_misfit(index + 1, named[-1] + 1, header)}"
                )
            cells[index - 1] += (header.delimiter + cells[index]).where(is_filled, "")
    return Table(
        path, header, cells[named].set_axis([header.names[index] for index in named], axis="columns")
    )


def of_frame(frame: pd.DataFrame, source: object) -> Table:
    """Columns of numbers stay as they are, and all others become texts."""
    names = [*map(folded, frame.columns)]
    frame = (
        frame.set_axis(names, axis="columns").set_axis(range(1, len(frame) + 1)).loc[:, [*map(bool, names)]]
    )
    for number, kind in enumerate(frame.dtypes):
        if kind.kind not in "iuf":
            frame.isetitem(number, frame.iloc[:, number].astype(str).fillna("").array)
    return Table(source, Header(0, ",", names), frame)


def _regular_cells(path: Path, header: Header, encoding: str | None) -> pd.DataFrame | None:
    """Ten times as fast as pandas' own parsers give texts. None unless each line is a row of one width."""
    import pyarrow
    import pyarrow.csv

    with opened(path, encoding) as file:
        if f'{header.delimiter} "' in file.read(2**16):
            return None
    names = [*map(str, range(len(header.names)))]
    try:
        cells = pyarrow.csv.read_csv(
            path,
            pyarrow.csv.ReadOptions(skip_rows=header.above, column_names=names, encoding=encoding or "utf8"),
            pyarrow.csv.ParseOptions(
                delimiter=header.delimiter, newlines_in_values=True, ignore_empty_lines=False
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pyarrow.large_string())),
        )
    except ValueError, OSError:
        return None
    frame: pd.DataFrame = cells.to_pandas()
    if any(frame[name].str.contains("\n", regex=False).any() for name in names):  # A quote may be stray.
        return None
    return frame.set_axis(range(len(names)), axis="columns")


def _any_cells(path: Path, header: Header, encoding: str | None) -> pd.DataFrame:
    """With one spare column. A short row ends in NaN."""
    import pandas as pd

    width = len(header.names) + 1
    with opened(path, encoding) as file:
        for _ in range(header.above):
            file.readline()
        options: dict[str, Any] = {"na_filter": False, "skip_blank_lines": False, "skipinitialspace": True}
        try:
            parts = pd.read_csv(
                file,
                sep=header.delimiter,
                names=range(width),
                dtype=str,
                engine="python",
                chunksize=1 + CHUNK_CELLS // width,
                **options,
            )
            return pd.concat(parts)
        except pd.errors.ParserError, csv.Error:
            raise InputError(f"{path}, {_first_bad_row(path, header, encoding)}") from None


def _first_bad_row(path: Path, header: Header, encoding: str | None) -> str:
    """And what is wrong with it."""
    number, width = header.above + 1, len(header.names)
    with opened(path, encoding) as file, suppress(csv.Error):
        for row in csv.reader(
            islice(file, header.above, None), delimiter=header.delimiter, strict=True, skipinitialspace=True
        ):
            if len(row) > width + 1:
                return f"row {number}: {_misfit(len(row), width, header)}"
            number += 1
    return f"row {number}: a quote is not closed. {_advice(header)}"


def _without_litter(cells: pd.DataFrame, header: Header) -> pd.DataFrame:
    blank, repeated = cells, cells[: len(cells) * header.is_written]
    for index, name in zip(range(len(cells.columns)), [*header.names, ""], strict=False):
        if len(blank):
            blank = blank[blank[index].fillna("").str.strip() == ""]
        if name and len(repeated):
            repeated = repeated[repeated[index].str.strip(_PADDING).str.casefold() == name]
    litter = blank.index.union(repeated.index)
    return cells[len(litter) :] if litter.equals(cells.index[: len(litter)]) else cells.drop(litter)


def _misfit(fields: int, width: int, header: Header) -> str:
    return f"there are {fields} fields under a header of {width}. {_advice(header)}"


def _advice(header: Header) -> str:
    return (
        f"A text with {header.delimiter!r}, a quote or a line break must stand in double quotes, with its "
        "own quotes doubled."
    )


@contextmanager
def _parquet_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, NotImplementedError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from error
