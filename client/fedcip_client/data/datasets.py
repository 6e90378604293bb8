"""Loads a data set from disk. Nothing is ever downloaded."""

import gzip
import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.metadata import distribution
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from fedcip_client.data import images
from fedcip_client.data.reading import Reading
from fedcip_client.data.splits import Splits, find_splits, held_out, is_data_file
from fedcip_common.errors import InputError
from fedcip_common.kit.preparation import Preparation
from fedcip_common.model.layout import Integers
from fedcip_textwm import reading as documents
from fedcip_textwm.labels import classes_of, sorted_labels, spelling

Array = NDArray[Any]
MAX_CLASSES = 100_000
PLAIN = Reading()


@dataclass(frozen=True)
class Samples:
    x: Array
    """Images are bytes, channels first, and reach the model divided by 255. Others reach it as they are."""
    y: Array
    """The numbers of the classes, or in a regression float32."""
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
    """The classes, or in a regression the names of the outputs."""
    preparation: Preparation | None = None
    notes: tuple[str, ...] = ()
    """What was left out, or not understood."""

    def in_order(self, labels: tuple[str, ...]) -> Self:
        """Renumbered to the federation's labels, of which this data set may lack some."""
        if labels[: len(self.labels)] == self.labels or self.train.y.dtype.kind == "f":
            return self
        places = {spelling(label): number for number, label in enumerate(labels)} | {
            label: number for number, label in enumerate(labels)
        }
        numbers = np.array([places.get(label, places.get(spelling(label), -1)) for label in self.labels])
        present = np.union1d(self.train.y, self.test.y)
        if unknown := [self.labels[each] for each in present if numbers[each] < 0]:
            raise InputError(
                f"The data has labels that the federation does not know: {', '.join(unknown[:10])}."
            )
        train, test = (replace(part, y=numbers[part.y]) for part in (self.train, self.test))
        return replace(self, train=train, test=test, labels=labels)


def load_dataset(name: str, data_dir: str | None, reading: Reading = PLAIN) -> Dataset:
    if name == "digits":
        return _digits()
    if name in ("mnist", "fashion-mnist", "cifar10"):
        if data_dir is None:
            raise InputError(f"FedCIP downloads nothing: set task.data-dir to the folder that holds {name}.")
        if not Path(data_dir).is_dir():
            raise InputError(f"task.data-dir: there is no folder {data_dir}.")
        return _cifar10(Path(data_dir)) if name == "cifar10" else _idx_files(Path(data_dir), name)
    if not (path := Path(name)).exists():
        raise InputError(
            f"task.dataset: there is nothing at {path}. Use digits, mnist, fashion-mnist, cifar10, or a path."
        )
    if (path.is_file() and zipfile.is_zipfile(path)) or path.suffix.lower() == ".npz":
        return _npz(path, reading)
    splits = find_splits(path)
    dataset = {"images": _images, "texts": _documents, "table": _table}[kind_of(splits.train, reading)](
        splits, reading
    )
    return replace(dataset, notes=(*splits.notes(), *dataset.notes))


def kind_of(path: Path, reading: Reading) -> Literal["images", "texts", "table"]:
    """Of a file, or of class folders. Those with any image are of images, whatever lies beside them."""
    if path.is_dir():
        if reading.model != "ngram" and any(map(images.is_image, images.files_under(path))):
            return "images"
        inside = (each for each in images.files_under(path) if each.parent != path)
        return (
            "texts"
            if reading.model == "ngram" or any(is_data_file(each) or not each.suffix for each in inside)
            else "images"
        )
    from fedcip_client.data.tables import has_documents  # Imports pandas.

    return "texts" if documents.is_json(path, reading.encoding) or has_documents(path, reading) else "table"


def from_arrays(
    source: object, x: Array, y: Array, is_test: Array | None, reading: Reading = PLAIN
) -> Dataset:
    """Labels may be whole numbers or words. Without `is_test`, a tenth is held out."""
    if reading.objective != "regression":
        labels, y = _number_labels(source, y.reshape(-1))
    elif y.dtype.kind in "iuf" and np.isfinite(y).all():
        y = y.reshape(len(y), -1).astype(np.float32)
        labels = tuple(f"output {number + 1}" for number in range(y.shape[1]))
    else:
        raise InputError(f"{source}: a regression needs labels that are finite numbers.")
    is_test, x = held_out(y, reading.seed) if is_test is None else is_test, as_inputs(source, x, reading)
    return Dataset(Samples(x[~is_test], y[~is_test]), Samples(x[is_test], y[is_test]), labels)


def _from_parts(source: object, parts: Sequence[tuple[Array, Array]], reading: Reading = PLAIN) -> Dataset:
    """The samples and the labels for training and, if there is a second part, for testing."""
    for part, (x, y) in zip(("training", "test"), parts, strict=False):
        if (
            x.ndim < 2
            or y.shape[:1] != x.shape[:1]
            or (y.size != len(x) and reading.objective != "regression")
        ):
            raise InputError(
                f"{source}: the {part} samples have shape {x.shape}, but their labels {y.shape}."
            )
    (x, y), (x_test, y_test) = parts[0], parts[-1]
    if not len(x) or x.shape[1:] != x_test.shape[1:]:
        raise InputError(f"{source}: the training samples have shape {x.shape}, the test {x_test.shape}.")
    if len(parts) == 1:
        return from_arrays(source, x, y, None, reading)
    labels = np.concatenate([y.reshape(len(y), -1), y_test.reshape(len(y_test), y[0].size)])
    return from_arrays(source, np.concatenate([x, x_test]), labels, np.arange(len(labels)) >= len(y), reading)


def _number_labels(source: object, y: Array) -> tuple[tuple[str, ...], Integers]:
    """Numbers from 0 are the model's outputs, even if some are missing. Any others are just names."""
    distinct, numbers = np.unique(y, return_inverse=True)
    if y.dtype.kind in "fc" and not (np.isfinite(distinct).all() and (distinct == np.floor(distinct)).all()):
        raise InputError(
            f"{source}: labels must be words or whole numbers. For quantities, set task.objective = "
            '"regression".'
        )
    names = distinct.astype(str if y.dtype.kind in "USO" else np.int64).astype(str).tolist()
    places = np.array([int(each) if re.fullmatch(r"\d{1,5}", each) else -1 for each in map(spelling, names)])
    if places.min() == 0:
        return tuple(map(str, range(places.max() + 1))), places[numbers]
    labels = sorted_labels(names)
    if len(labels) > MAX_CLASSES:
        raise InputError(f"{source} has {len(labels):,} classes, and the limit is {MAX_CLASSES:,}.")
    place_of = {spelling(label): number for number, label in enumerate(labels)}
    return labels, np.array([place_of[spelling(name)] for name in names])[numbers]


def as_inputs(source: object, x: Array, reading: Reading = PLAIN) -> Array:
    """Whole numbers may be a model's tokens, and are kept unless it is a built-in one."""
    if x.dtype.kind not in "buif" or (x.dtype.kind == "f" and not np.isfinite(x).all()):
        raise InputError(f"{source}: the samples hold NaN, infinity or values that are no numbers.")
    if x.dtype == np.uint8 and x.ndim == 3:
        return x[:, None]
    if x.dtype == np.uint8 and x.ndim == 4:
        return np.ascontiguousarray(x.transpose(0, 3, 1, 2)) if x.shape[3] <= 4 < x.shape[1] else x
    is_built_in = reading.model and ":" not in reading.model and reading.model != "ngram"
    return x.astype(np.float32 if x.dtype.kind in "bf" or is_built_in else np.int64, copy=False)


def text_samples(texts: list[str], names: list[str], labels: tuple[str, ...]) -> Samples:
    from fedcip_textwm.classifiers.ngram import (
        encode,  # Imports scikit-learn, which image data need not wait for.
    )
    from fedcip_textwm.classifiers.training import targets_of

    return Samples(encode(texts).numpy(), targets_of(names, labels).numpy(), np.array(texts, object))


def _documents(splits: Splits, reading: Reading) -> Dataset:
    if reading.objective == "regression":
        raise InputError(f"{splits.train} holds texts, for which there is no built-in regression.")
    train, *test = (
        documents.read(
            path,
            text_column=reading.text_column,
            label_column=reading.label_column,
            encoding=reading.encoding,
        )
        for path in filter(None, splits[:2])
    )
    labels = classes_of(
        [label for part in (train, *test) for label in part.labels], fewest=1
    )  # Others may hold the rest.
    samples = text_samples(*train, labels)
    if test:
        return Dataset(samples, text_samples(*test[0], labels), labels)
    is_test = held_out(samples.y, reading.seed)
    return Dataset(samples.take(np.flatnonzero(~is_test)), samples.take(np.flatnonzero(is_test)), labels)


def _table(splits: Splits, reading: Reading) -> Dataset:
    from fedcip_client.data.preparing import fit, inputs_of, strangers
    from fedcip_client.data.tables import read_rows

    parts = [read_rows(splits.train, reading)]
    preparation = reading.preparation or fit(parts, reading.scale)
    parts += (
        [
            read_rows(
                splits.test,
                replace(reading, preparation=preparation, objective=reading.objective or "classification"),
            )
        ]
        if splits.test
        else []
    )
    notes = [f"Columns left out: {', '.join(parts[0].left_out[:20])}."] * bool(parts[0].left_out)
    notes += [note for each in parts for note in strangers(each, preparation)]
    arrays, target = [], preparation.target
    while parts:  # The cells take far more room than the inputs.
        rows = parts.pop(0)
        y = np.asarray(rows.targets, float if target else str)
        arrays.append((inputs_of(rows, preparation), (y - target.centre) / target.scale if target else y))
        del rows
    dataset = _from_parts(splits.train, arrays, reading)
    return replace(
        dataset,
        labels=(target.name,) if target else dataset.labels,
        preparation=preparation,
        notes=tuple(notes),
    )


def _images(splits: Splits, reading: Reading) -> Dataset:
    if reading.objective == "regression":
        raise InputError(f"{splits.train} has class folders, which give a regression no numbers.")
    if splits.test and not any(map(Path.is_dir, splits.test.iterdir())):  # As in a contest, it has no labels.
        unlabelled = f"Not used, since it has no class folders: {splits.test.name}."
        dataset = _images(Splits(splits.train), reading)
        return replace(dataset, notes=(unlabelled, *dataset.notes))
    parts = [images.list_class_folders(path) for path in (splits.train, splits.test) if path]
    arrays = [(images.read_images(each.paths, reading.size), np.array(each.labels)) for each in parts]
    return replace(
        _from_parts(splits.train, arrays, reading), notes=tuple(note for each in parts for note in each.notes)
    )


def _digits() -> Dataset:
    """Scikit-learn's file, without the second that importing it would cost each process."""
    path = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    rows = np.loadtxt(str(path), np.int64, delimiter=",")
    pixels = rows[:, :-1].reshape(-1, 1, 8, 8) / 16
    return from_arrays("digits", pixels, rows[:, -1], np.arange(len(rows)) % 5 == 0)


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

    return _from_parts(
        folder, [(read(f"{part}-images-idx3"), read(f"{part}-labels-idx1")) for part in ("train", "t10k")]
    )


def _cifar10(folder: Path) -> Dataset:
    from torchvision.datasets import CIFAR10

    for place in (folder, folder / "cifar10"):
        if (place / "train").is_dir():
            return _images(find_splits(place), PLAIN)
    root = folder.parent if folder.name == CIFAR10.base_folder else folder
    try:
        train, test = CIFAR10(root, train=True), CIFAR10(root, train=False)
    except RuntimeError:
        raise InputError(
            f"task.data-dir: {folder} holds neither an intact {CIFAR10.base_folder} nor train/CLASS folders."
        ) from None
    names = np.array(train.classes)
    return _from_parts(folder, [(each.data, names[each.targets]) for each in (train, test)])


def _npz(path: Path, reading: Reading) -> Dataset:
    names = ("x_train", "y_train", "x_test", "y_test")
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            stored = {name.lower(): name for name in archive.files}
            if path.suffix.lower() != ".npz" and not stored.keys() & set(names):
                raise InputError(f"{path} is a workbook or an archive. Save it as CSV, or unpack it.")
            if missing := [name for name in names if name not in stored]:
                raise InputError(f"{path} lacks {', '.join(missing)}. It has {', '.join(archive.files)}.")
            arrays = [archive[stored[name]] for name in names]
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"task.dataset: {path} is no .npz file of plain arrays: {error}.") from error
    return _from_parts(path, [(arrays[0], arrays[1]), (arrays[2], arrays[3])], reading)
