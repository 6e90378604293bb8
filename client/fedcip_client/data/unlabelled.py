"""Samples that need no labels, to predict on or to make probes from."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedcip_client.data import images
from fedcip_client.data.datasets import Array, as_inputs
from fedcip_client.data.reading import Reading
from fedcip_client.data.splits import find_splits, is_data_file
from fedcip_common import tables
from fedcip_common.errors import InputError
from fedcip_common.tables import Table, folded
from fedcip_textwm.reading import TEXT_NAMES, read_columns


@dataclass(frozen=True)
class Unlabelled:
    inputs: Array
    """As the model takes them, but for texts, which are objects."""
    keys: dict[str, Sequence[Any]]
    """What tells the samples apart: their rows or files, and a table's other columns."""
    notes: Sequence[str] = ()


def read_unlabelled(
    path: Path, reading: Reading, shape: tuple[int, ...], most: int | None = None
) -> Unlabelled:
    """`most` limits the images that are read, evenly."""
    if not path.exists():
        raise InputError(f"There are no samples at {path}.")
    files = list(images.files_under(path)) if path.is_dir() else [path]
    if found := [each for each in files if images.is_image(each)]:
        notes = [f"{len(files) - len(found):,} files are no images, and were left out."] * (
            len(found) < len(files)
        )
        found = [
            found[each]
            for each in np.linspace(0, len(found) - 1, min(len(found), most or len(found))).astype(int)
        ]
        return Unlabelled(_pixels(found, shape), {"file": [_name(each, path) for each in found]}, notes)
    if path.is_dir() and (train := find_splits(path).train).is_file() and most:
        return read_unlabelled(train, reading, shape, most)
    if path.is_dir():
        if not (texts := [each for each in files if is_data_file(each) or not each.suffix]):
            raise InputError(f"{path} holds no images and no texts.")
        return Unlabelled(
            np.array([_text(each, reading) for each in texts], object),
            {"file": [_name(each, path) for each in texts]},
        )
    if path.suffix.lower() == ".npy":
        try:
            return of_array(np.load(path, allow_pickle=False), reading)
        except (ValueError, EOFError) as error:
            raise InputError(f"Cannot read the samples in {path}: {error}.") from None
    if reading.preparation:
        from fedcip_client.data.tables import read_unlabelled_table  # Imports pandas.

        return of_table(read_unlabelled_table(path, reading), reading)
    if path.suffix.lower() == ".txt":
        return of_array(np.array(_text(path, reading).splitlines(), object), reading)
    names = (folded(reading.text_column),) if reading.text_column else TEXT_NAMES
    return of_array(
        np.array([text for text, _ in read_columns(path, names, names, reading.encoding)], object), reading
    )


def of_array(samples: Array, reading: Reading) -> Unlabelled:
    is_text = samples.dtype.kind in "OU" and samples.ndim == 1
    inputs = samples.astype(object) if is_text else as_inputs("The samples", samples, reading)
    return Unlabelled(inputs, {"sample": range(1, len(samples) + 1)})


def of_table(table: Table, reading: Reading) -> Unlabelled:
    from fedcip_client.data.preparing import inputs_of, strangers
    from fedcip_client.data.tables import rows_of

    if not (preparation := reading.preparation):
        raise InputError("This federation did not train on a table.")
    rows = rows_of(table, reading, needs_labels=False)
    others = {name: table.cells[name].tolist() for name in rows.left_out if name in table.cells}
    lines = [*map(table.line, table.cells.index)]
    return Unlabelled(
        inputs_of(rows, preparation), {"row": lines, **others}, list(strangers(rows, preparation))
    )


def _pixels(paths: list[Path], shape: tuple[int, ...]) -> Array:
    """At the model's size, or else at the first one's."""
    channels, height, width = shape if len(shape) == 3 else images.read_image(paths[0], None).shape
    pixels = images.read_images(paths, (height, width))
    return pixels.mean(1, keepdims=True).round().astype(np.uint8) if channels == 1 else pixels


def _text(path: Path, reading: Reading) -> str:
    with tables.opened(path, reading.encoding) as file:
        return file.read(tables.MOST_CHARACTERS).rstrip()


def _name(path: Path, root: Path) -> str:
    return path.name if path == root else str(path.relative_to(root))
