"""Loads a data set from disk. Nothing is ever downloaded."""

import gzip
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedcip_client.data.images import read_class_folders
from fedcip_client.data.tables import find_header, read_table
from fedcip_client.data.texts import holds_text, read_parts
from fedcip_common.errors import InputError
from fedcip_common.model.layout import Integers
from fedcip_textwm.labels import classes_of

Array = NDArray[Any]
Size = tuple[int, int] | None
MAX_CLASSES = 100_000


@dataclass(frozen=True)
class Samples:
    x: Array
    """Images are bytes, channels first, and reach the model divided by 255. Others reach it as they are."""
    y: Integers
    texts: Array | None = None
    """For text, the documents whose n-gram ids are in `x`."""

    def __len__(self) -> int:
        return len(self.y)

    def take(self, indices: Integers) -> Self:
        texts = None if self.texts is None else self.texts[indices]
        return type(self)(self.x[indices], self.y[indices], texts)


@dataclass(frozen=True)
class Dataset:
    train: Samples
    test: Samples
    labels: tuple[str, ...]
    columns: tuple[str, ...] = ()

    def with_columns(self, columns: tuple[str, ...]) -> Self:
        """A table's columns in the federation's order. Others that it has are left out."""
        if columns == self.columns or not (columns and self.columns):
            return self
        if missing := [name for name in columns if name not in self.columns]:
            raise InputError(f"The table lacks the federation's columns {', '.join(missing[:10])}.")
        order = [self.columns.index(name) for name in columns]
        train, test = (replace(part, x=part.x[:, order]) for part in (self.train, self.test))
        return type(self)(train, test, self.labels, columns)

    def in_order(self, labels: tuple[str, ...]) -> Self:
        """Renumbered to the federation's labels, of which this data set may lack some."""
        if labels[: len(self.labels)] == self.labels:
            return self
        if unknown := [label for label in self.labels if label not in labels]:
            raise InputError(
                f"The data has labels that the federation does not know: {', '.join(unknown[:10])}."
            )
        numbers = np.array([labels.index(label) for label in self.labels])
        train, test = (replace(part, y=numbers[part.y]) for part in (self.train, self.test))
        return type(self)(train, test, labels, self.columns)


def load_dataset(name: str, data_dir: str | None, size: Size = None) -> Dataset:
    """Images in class folders are scaled and cropped to `size`, a height and a width."""
    if name == "digits":
        return _digits()
    if name in ("mnist", "fashion-mnist", "cifar10"):
        if data_dir is None:
            raise InputError(f"FedCIP downloads nothing: set task.data-dir to the folder that holds {name}.")
        if not Path(data_dir).is_dir():
            raise InputError(f"task.data-dir: there is no folder {data_dir}.")
        return _cifar10(Path(data_dir)) if name == "cifar10" else _idx_files(Path(data_dir), name)
    path = Path(name)
    if not path.exists():
        raise InputError(
            f"task.dataset: there is nothing at {path}. Use digits, mnist, fashion-mnist, cifar10, or a path."
        )
    if header := find_header(path):
        table = read_table(path, header)
        numbered = all(label.isdecimal() for label in table.labels)
        dataset = _with_a_tenth_held_out(path, table.x, np.array(table.labels, float if numbered else str))
        return replace(dataset, columns=table.columns)
    if holds_text(path):
        return _documents(path)
    return _class_folders(path, size) if path.is_dir() else _npz(path)


def from_arrays(source: object, x_train: Array, y_train: Array, x_test: Array, y_test: Array) -> Dataset:
    """Labels may be whole numbers, which are then the model's outputs, or words."""
    for part, x, y in (("training", x_train, y_train), ("test", x_test, y_test)):
        if x.ndim < 2 or y.shape not in ((len(x),), (len(x), 1)):
            raise InputError(
                f"{source}: the {part} samples have shape {x.shape}, but their labels {y.shape}."
            )
        if x.dtype.kind not in "buif" or (x.dtype.kind == "f" and not np.isfinite(x).all()):
            raise InputError(
                f"{source}: the {part} samples hold NaN, infinity or values that are no numbers."
            )
    if not len(x_train) or x_train.shape[1:] != x_test.shape[1:]:
        raise InputError(
            f"{source}: the training samples have shape {x_train.shape}, the test {x_test.shape}."
        )
    labels, y = _number_labels(source, np.concatenate([y_train.reshape(-1), y_test.reshape(-1)]))
    return Dataset(
        Samples(_as_input(x_train), y[: len(x_train)]), Samples(_as_input(x_test), y[len(x_train) :]), labels
    )


def _number_labels(source: object, y: Array) -> tuple[tuple[str, ...], Integers]:
    if y.dtype.kind in "US":
        names, numbers = np.unique(y.astype(str), return_inverse=True)
        return tuple(names.tolist()), numbers
    if not ((y >= 0) & (y < MAX_CLASSES) & (y == np.floor(y))).all():
        raise InputError(f"{source}: labels must be words, or whole numbers from 0 to {MAX_CLASSES - 1:,}.")
    return tuple(map(str, range(int(y.max()) + 1))), y.astype(np.int64)


def _as_input(x: Array) -> Array:
    if x.dtype == np.uint8 and x.ndim == 3:
        return x[:, None]
    if x.dtype == np.uint8 and x.ndim == 4:
        return np.ascontiguousarray(x.transpose(0, 3, 1, 2)) if x.shape[3] <= 4 < x.shape[1] else x
    return x.astype(np.float32 if x.dtype.kind in "bf" else np.int64, copy=False)


def text_samples(texts: list[str], names: list[str], labels: tuple[str, ...]) -> Samples:
    from fedcip_textwm.classifiers.ngram import (
        encode,  # Imports scikit-learn, which image data need not wait for.
    )
    from fedcip_textwm.classifiers.training import targets_of

    return Samples(encode(texts).numpy(), targets_of(names, labels).numpy(), np.array(texts, object))


def _documents(path: Path) -> Dataset:
    train, test = read_parts(path)
    labels = classes_of(train.labels + test.labels, fewest=1)  # The other clients may hold the rest.
    return Dataset(text_samples(*train, labels), text_samples(*test, labels), labels)


def _digits() -> Dataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    x, held_out = (digits.images[:, None] / 16), np.arange(len(digits.target)) % 5 == 0
    return from_arrays("digits", x[~held_out], digits.target[~held_out], x[held_out], digits.target[held_out])


def _idx_files(folder: Path, name: str) -> Dataset:
    """MNIST's format, as its publishers, Debian or torchvision lay it out. Their checksums differ."""
    places = [folder, folder / "raw", folder / ("MNIST" if name == "mnist" else "FashionMNIST") / "raw"]

    def read(stem: str) -> Array:
        paths = [place / f"{stem}-ubyte{suffix}" for place in places for suffix in ("", ".gz")]
        path = next((path for path in paths if path.is_file()), None)
        if path is None:
            raise InputError(f"task.data-dir: {folder} does not hold {name}: there is no {stem}-ubyte.gz.")
        try:
            content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
            shape = np.frombuffer(content, ">u4", content[3], 4)
            return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(*shape).copy()
        except Exception as error:
            raise InputError(f"{path} is damaged: {error}.") from error

    stems = [f"{part}-{kind}" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]
    return from_arrays(folder, *map(read, stems))


def _cifar10(folder: Path) -> Dataset:
    from torchvision.datasets import CIFAR10

    for place in (folder, folder / "cifar10"):
        if (place / "train").is_dir():
            return _class_folders(place)
    root = folder.parent if folder.name == CIFAR10.base_folder else folder
    try:
        train, test = CIFAR10(root, train=True), CIFAR10(root, train=False)
    except RuntimeError:
        raise InputError(
            f"task.data-dir: {folder} holds neither an intact {CIFAR10.base_folder} nor train/CLASS folders."
        ) from None
    names = np.array(train.classes)
    return from_arrays(folder, train.data, names[train.targets], test.data, names[test.targets])


def _class_folders(folder: Path, size: Size = None) -> Dataset:
    """`train/CLASS/*` and `test/CLASS/*`, or just `CLASS/*`, of which every tenth image is held out."""
    if (folder / "train").is_dir():
        x, y = read_class_folders(folder / "train", size)
        tests = [folder / name for name in ("test", "val") if (folder / name).is_dir()]
        if tests:
            return from_arrays(folder, x, y, *read_class_folders(tests[0], size))
    else:
        x, y = read_class_folders(folder, size)
    return _with_a_tenth_held_out(folder, x, y)


def _with_a_tenth_held_out(source: Path, x: Array, y: Array) -> Dataset:
    held_out = np.arange(len(y)) % 10 == 9
    return from_arrays(source, x[~held_out], y[~held_out], x[held_out], y[held_out])


def _npz(path: Path) -> Dataset:
    names = ("x_train", "y_train", "x_test", "y_test")
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            stored = {name.lower(): name for name in archive.files}
            if missing := [name for name in names if name not in stored]:
                raise InputError(f"{path} lacks {', '.join(missing)}. It has {', '.join(archive.files)}.")
            arrays = [archive[stored[name]] for name in names]
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"task.dataset: {path} is no .npz file of plain arrays: {error}.") from error
    return from_arrays(path, *arrays)
