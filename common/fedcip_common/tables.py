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
            "as "
            "cp1252 or utf-16, as task.encoding or with --encoding."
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
    named = [index for index, name in enumerate(header.names) if name]
    table = Table(path, header, pd.DataFrame())
    spills = header.names[named[-1]] == texts
    parts = []
    for cells in _chunks(path, header, encoding, is_strict=texts is not None):
        cells = _without_litter(cells, header)
        for index in range(len(cells.columns) - 1, named[-1], -1):
            if not (is_filled := cells[index].str.strip() != "").any():
                continue
            if not (spills and index < len(header.names)):
                raise InputError(
                    f"{table.where(is_filled.idxmax())}: {_too_many(index + 1, named[-1] + 1, header)}"
                )
            cells[index - 1] += (header.delimiter + cells[index]).where(is_filled, "")
        parts.append(cells[named].set_axis([header.names[index] for index in named], axis="columns"))
    return Table(path, header, pd.concat(parts))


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


def _chunks(path: Path, header: Header, encoding: str | None, is_strict: bool) -> Iterator[pd.DataFrame]:
    import pandas as pd

    width = len(header.names) + 1
    with opened(path, encoding) as file:
        for _ in range(header.above):
            file.readline()
        try:
            for cells in pd.read_csv(
                file,
                sep=header.delimiter,
                names=range(width),
                dtype=str,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
                engine="python" if is_strict else "c",
                chunksize=max(1, CHUNK_CELLS // width),
            ):
                yield cells.fillna("")
        except (pd.errors.ParserError, csv.Error) as error:
            if fields := re.search(r"in line (\d+), saw (\d+)", str(error)):
                cause = _too_many(int(fields[2]), width - 1, header)
                raise InputError(f"{path}, row {header.above + int(fields[1])}: {cause}") from None
            raise InputError(
                f"{path}, {_first_bad_row(path, header, encoding)}: a quote is not closed. {_advice(header)}"
            ) from None


def _first_bad_row(path: Path, header: Header, encoding: str | None) -> str:
    with opened(path, encoding) as file:
        rows, good = (
            csv.reader(
                islice(file, header.above, None),
                delimiter=header.delimiter,
                strict=True,
                skipinitialspace=True,
            ),
            0,
        )
        with suppress(csv.Error):
            for _ in rows:
                good += 1
    return f"row {header.above + good + 1}"


def _without_litter(cells: pd.DataFrame, header: Header) -> pd.DataFrame:
    blank, repeated = cells.index, cells.index[: len(cells) * header.is_written]
    for index, name in enumerate([*header.names, ""]):
        blank = blank[cells.loc[blank, index].str.strip() == ""]
        if name:
            repeated = repeated[cells.loc[repeated, index].str.strip(_PADDING).str.casefold() == name]
    return cells.drop(blank.union(repeated))


def _too_many(fields: int, width: int, header: Header) -> str:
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
