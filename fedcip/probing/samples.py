"""The samples from which probes are made. They need no labels."""

from collections.abc import Iterable, Mapping
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedcip.probing.inputs import Batch
from fedcip_client.data.batches import Data, Loaded, tensors_in
from fedcip_client.data.datasets import PLAIN, Dataset, Samples, as_inputs, load_dataset
from fedcip_client.data.reading import Reading
from fedcip_client.data.unlabelled import read_unlabelled
from fedcip_common.config.models import BUILT_IN_DATA, Task
from fedcip_common.errors import InputError
from fedcip_common.kit.terms import Terms

FEWEST, MOST = 8, 2000


def load_samples(given: Any, terms: Terms, reading: Reading = PLAIN) -> Batch:
    """From a path, an array or a tensor, a list of texts, or a loader."""
    if isinstance(given, str | PathLike):
        given = _read(Path(given), reading, terms.sample_shape)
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


def public_samples(task: Task) -> Batch:
    """The members' own data is never taken unasked, since a suspect or an arbiter would see it."""
    if task.loaders or task.dataset not in BUILT_IN_DATA:
        raise InputError(
            "Give --data: a few hundred inputs that the suspect may see. The federation's own data may be "
            "confidential, so it is not used unless you name it."
        )
    try:
        return _held_out(load_dataset(task.dataset, task.data_dir))
    except InputError as error:
        raise InputError(f"Give --data, since the federation's data set is not here ({error})") from error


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
    if samples.ndim < 2:
        raise InputError(f"The samples have shape {samples.shape}, and each should be an array.")
    x = as_inputs("samples", samples)
    if x.ndim == 2:
        return x.astype(np.float32) if samples.dtype == np.uint8 else x
    pixels = np.rint(x * 255) if x.dtype.kind == "f" else None
    if pixels is not None and np.allclose(pixels.clip(0, 255), x * 255, atol=1e-3):
        return np.asarray(pixels, np.uint8)
    return x


def _held_out(dataset: Dataset) -> Batch:
    return samples_in(dataset.test if len(dataset.test) >= FEWEST else dataset.train)


def _read(path: Path, reading: Reading, shape: tuple[int, ...]) -> Any:
    if str(path) == "digits" or path.suffix.lower() == ".npz" or any(path.glob("**/*-ubyte*")):
        return _held_out(load_dataset("mnist", str(path)) if path.is_dir() else load_dataset(str(path), None))
    return read_unlabelled(path, reading, shape, MOST).inputs
