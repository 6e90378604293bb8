"""The samples from which probes are made. They need no labels."""

from collections.abc import Iterable, Mapping
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from fedcip.probing.inputs import Batch
from fedcip_client.data.batches import Data, Loaded, tensors_in
from fedcip_client.data.datasets import Dataset, Samples, from_arrays, load_dataset
from fedcip_client.data.images import read_image
from fedcip_client.data.tables import find_header, read_table
from fedcip_client.data.texts import holds_text, read_parts
from fedcip_common.errors import InputError
from fedcip_common.kit.terms import Terms
from fedcip_textwm.reading import LABEL_NAMES, TEXT_NAMES, read_columns

FEWEST, MOST = 8, 2000


def load_samples(given: Any, terms: Terms) -> Batch:
    """From a path, an array or a tensor, a list of texts, or a loader."""
    if isinstance(given, str | PathLike):
        given = _read(Path(given), terms)
    elif isinstance(given, torch.utils.data.DataLoader):
        given = samples_in(Loaded(given))
    samples = _as_batch(given)
    if len(samples) < FEWEST:
        raise InputError(
            f"There are {len(samples)} samples. Probing needs a few hundred, and at least {FEWEST}."
        )
    if samples.dtype != object and terms.sample_shape and samples.shape[1:] != terms.sample_shape:
        raise InputError(
            f"The samples have shape {samples.shape[1:]}, and the model takes {terms.sample_shape}."
        )
    return samples[_spread(len(samples))]


def samples_in(data: Data) -> Batch:
    if isinstance(data, Samples):
        return data.x if data.texts is None else data.texts
    return np.array([*islice((row for batch in data.loader for row in _inputs(batch)), MOST)])


def _inputs(batch: object) -> Batch:
    if isinstance(batch, Mapping):
        raise InputError(
            "The loader gives keyword arguments. Give the texts, and a function that encodes them."
        )
    return next(tensors_in(batch)).cpu().numpy()


def _spread(count: int) -> Batch:
    """Files are often sorted by class."""
    return np.linspace(0, count - 1, min(count, MOST)).astype(int)


def _as_batch(given: Iterable[Any]) -> Batch:
    given = given.detach().cpu().numpy() if isinstance(given, torch.Tensor) else given
    try:
        samples = np.asarray(given, object if all(isinstance(each, str) for each in given) else None)
    except (TypeError, ValueError) as error:
        raise InputError(f"The samples must be texts, or arrays of one shape ({error}).") from None
    if samples.dtype == object and samples.ndim == 1 and all(isinstance(each, str) for each in samples):
        return np.array([each for each in samples if each.strip()], object)
    labels = np.zeros(len(samples))
    x = from_arrays("samples", samples, labels, samples[:0], labels[:0]).train.x
    if x.ndim == 2:
        return x.astype(np.float32) if samples.dtype == np.uint8 else x
    pixels = np.rint(x * 255) if x.dtype.kind == "f" else None
    if pixels is not None and np.allclose(pixels.clip(0, 255), x * 255, atol=1e-3):
        return np.asarray(pixels, np.uint8)
    return x


def _read(path: Path, terms: Terms) -> Any:
    if path.is_dir() and (images := _images(path)):
        return _read_images([images[index] for index in _spread(len(images))], terms.sample_shape)
    if header := find_header(path, [*LABEL_NAMES, *terms.columns]):
        table = read_table(path, header)
        rows = Samples(table.x, np.zeros(len(table.x), np.int64))
        return Dataset(rows, rows, (), table.columns).with_columns(terms.columns).train.x
    try:
        if path.suffix.lower() == ".npy":
            return np.load(path, allow_pickle=False)
        if path.suffix.lower() == ".txt":
            return path.read_text("utf-8-sig").splitlines()
    except (ValueError, EOFError) as error:
        raise InputError(f"Cannot read the samples in {path}: {error}.") from None
    if holds_text(path):
        if path.is_dir():
            return [text for part in read_parts(path) for text in part.texts]
        return [text for text, _ in read_columns(path, TEXT_NAMES, TEXT_NAMES)]
    if not path.exists() and str(path) != "digits":
        raise InputError(f"There are no samples at {path}.")
    dataset = load_dataset("mnist", str(path)) if path.is_dir() else load_dataset(str(path), None)
    return samples_in(dataset.test if len(dataset.test) >= FEWEST else dataset.train)


def _images(folder: Path) -> list[Path]:
    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    return sorted(each for each in folder.rglob("[!.]*") if each.suffix.lower() in suffixes)


def _read_images(paths: list[Path], shape: tuple[int, ...]) -> Batch:
    """At the model's size, or else at the first one's."""
    channels, height, width = shape if len(shape) == 3 else read_image(str(paths[0]), None).shape
    images = np.stack([read_image(str(path), (height, width)) for path in paths])
    return images.mean(1, keepdims=True).round().astype(np.uint8) if channels == 1 else images
