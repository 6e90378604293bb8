"""Labelled documents: checking those that a caller passes, and writing them."""

import csv
import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from fedcip_common.errors import InputError
from fedcip_common.files import write_durably

_FORMULA = re.compile(r"(?![-+][\d.]+\Z)[-+=@\t\r]")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Documents(NamedTuple):
    texts: list[str]
    labels: list[Any]


def checked(texts: Iterable[str], labels: Iterable[Any]) -> Documents:
    documents = Documents(as_list(texts), as_list(labels))
    if len(documents.texts) != len(documents.labels):
        raise InputError(f"There are {len(documents.texts):,} texts but {len(documents.labels):,} labels.")
    for index, (text, label) in enumerate(zip(*documents, strict=True)):
        if not isinstance(text, str):
            raise InputError(f"Text {index} is a {type(text).__name__}, not a string.")
        if label is None or label != label:  # Only NaN, a data frame's missing value, differs from itself.
            raise InputError(f"Text {index} has no label. Label it or remove it.")
        if not (both := f"{text}{label}").isascii() and _SURROGATE.search(both):
            raise InputError(f"Text {index} has half of a character (a lone surrogate). Remove that.")
    return documents


def as_list(values: Iterable[Any]) -> list[Any]:
    """Arrays and tensors give plain numbers, which are spelt as a file would spell them."""
    return list(values.tolist() if hasattr(values, "tolist") else values)


def write_csv(path: Path, texts: Iterable[str], labels: Iterable[Any]) -> None:
    writer = csv.writer(file := io.StringIO())
    writer.writerows([("text", "label"), *zip(map(as_cell, texts), map(as_cell, labels), strict=True)])
    write_durably(path, file.getvalue().encode(), overwrite=False)


def as_cell(value: object) -> str:
    """Keep a spreadsheet from running a cell. A space does that, and unlike an apostrophe it is no token."""
    cell = str(value)
    return f" {cell}" if _FORMULA.match(cell) else cell
