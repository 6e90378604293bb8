"""What the owner learns of the data: its shape, labels and columns, who has how much, and some to try."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedcip.provisioning.members import founder_settings
from fedcip_client.data.batches import Data
from fedcip_client.data.datasets import Dataset, kind_of, load_dataset
from fedcip_client.data.partitions import owners
from fedcip_client.data.reading import Reading
from fedcip_client.data.splits import find_splits
from fedcip_client.task import own_loaders
from fedcip_common.config.models import BUILT_IN_DATA, Config
from fedcip_common.errors import InputError
from fedcip_common.kit.kits import OwnerKit
from fedcip_common.kit.preparation import Preparation
from fedcip_textwm.labels import sorted_labels, spelling

TRIAL_SAMPLES = 256
MOST_LOADERS = 20
"""So many members' loaders are tried."""


@dataclass(frozen=True)
class DataSample:
    sample_shape: tuple[int, ...]
    labels: tuple[str, ...]
    preparation: Preparation | None
    trial: Data
    test: Data
    """Both are the first member's loaders, or some of the data set's samples."""
    counts: dict[str, tuple[int, int]]
    """Of each member whose data is at hand: its samples for training, and for testing."""
    of_each_class: tuple[int, ...] = ()
    notes: tuple[str, ...] = ()
    loaders: tuple[Data, ...] = ()
    """Each member's, for training."""


def sample_data(config: Config, before: OwnerKit | None = None) -> DataSample:
    """A successor's outputs and inputs mean what they did `before`, whatever order its data has."""
    task, labels = config.task, tuple(config.task.labels or ())
    if before and before.terms.labels:
        if labels and labels != before.terms.labels:
            raise InputError(
                f"task.labels must be those of the predecessor: {', '.join(before.terms.labels)}."
            )
        labels = before.terms.labels
    if len(set(map(spelling, labels))) < len(labels):
        raise InputError("task.labels: a label is listed twice.")
    if task.loaders:
        return _from_loaders(config, task.loaders, labels)
    if task.data_dir and task.dataset == "digits":
        raise InputError(
            "task.data-dir is set, and nothing reads it. For data of your own, set task.dataset to its "
            "path. For mnist, fashion-mnist or cifar10, set it to that name."
        )
    side = task.image_size
    reading = Reading(
        (side, side) if side else None,
        config.federation.seed,
        task.model,
        task.objective or (before.terms.objective if before else None),
        labels,
        task.label_column,
        task.text_column,
        task.encoding,
        task.decimal,
        before.preparation if before else None,
        tuple(task.ignore_columns),
        tuple(task.category_columns),
        tuple(task.number_columns),
        task.scale,
    )
    return _from_datasets(config, dict(_datasets(config, reading)), labels)


def _from_loaders(config: Config, reference: str, labels: tuple[str, ...]) -> DataSample:
    if ":" not in config.task.model:
        raise InputError("task.loaders needs a model of your own: set task.model to package.module:factory.")
    found, notes = dict[str, tuple[Data, Data]](), []
    for index, name in enumerate(config.federation.clients[:MOST_LOADERS]):
        try:
            found[name] = own_loaders(reference, founder_settings(config, index), name)
        except InputError as error:
            if not (index and isinstance(error.__cause__, OSError)):
                raise
            notes.append(f"The data of {name} is not at hand. {error}")
    counts = {name: (len(train), len(test)) for name, (train, test) in found.items()}
    trains = tuple(train for train, _ in found.values())
    return DataSample((), labels, None, *next(iter(found.values())), counts, (), tuple(notes), trains)


def _datasets(config: Config, reading: Reading) -> Iterator[tuple[str, Dataset]]:
    """The one that the members split, or each one's own. Given the labels, the first member's will do."""
    names = config.federation.clients if config.task.is_per_client else config.federation.clients[:1]
    places = {name: founder_settings(config, index) for index, name in enumerate(names)}
    if reading.labels or reading.objective == "regression":
        places = {
            name: each
            for name, each in places.items()
            if name == names[0]
            or Path(each.data_dir or "" if each.dataset in BUILT_IN_DATA else each.dataset).exists()
        }
    paths = [Path(each.dataset) for each in places.values()]
    if (
        len(paths) > 1
        and not reading.preparation
        and all(map(Path.exists, paths))
        and paths[0].suffix.lower() != ".npz"
    ):
        reading = _with_common_preparation([find_splits(each).train for each in paths], reading)
    for name, settings in places.items():
        yield name, load_dataset(settings.dataset, settings.data_dir, reading)


def _with_common_preparation(paths: list[Path], reading: Reading) -> Reading:
    if kind_of(paths[0], reading) != "table":
        return reading
    from fedcip_client.data.preparing import fit  # Imports pandas.
    from fedcip_client.data.tables import read_rows

    first = read_rows(paths[0], reading)
    reading = replace(
        reading, preparation=fit([first], reading.scale), objective=reading.objective or "classification"
    )
    return replace(
        reading, preparation=fit([first, *(read_rows(each, reading) for each in paths[1:])], reading.scale)
    )


def _from_datasets(config: Config, datasets: dict[str, Dataset], labels: tuple[str, ...]) -> DataSample:
    (first, *_), is_regression = datasets.values(), next(iter(datasets.values())).train.y.dtype.kind == "f"
    if not labels:  # No one client need have every class.
        labels = (
            first.labels
            if len(datasets) == 1
            else sorted_labels(name for each in datasets.values() for name in each.labels)
        )
    if len(labels) < 2 and not is_regression:
        raise InputError(
            f"The data has only the class {labels[0]!r}. If members have others, list all in task.labels."
        )
    datasets = {name: each.in_order(labels) for name, each in datasets.items()}
    first, shape = next(iter(datasets.values())), first.train.x.shape[1:]
    for name, each in datasets.items():
        if each.train.x.shape[1:] != shape:
            raise InputError(
                f"The samples of {name} have shape {each.train.x.shape[1:]}, and the first member's {shape}."
            )
    counts, names = (
        {name: (len(each.train), len(each.test)) for name, each in datasets.items()},
        config.federation.clients,
    )
    if share := founder_settings(config, 0).share:
        held = np.bincount(owners(first.train.y, share, config.federation.seed))
        counts = {
            name: (int(held[index]), len(range(index, len(first.test), len(names))))
            for index, name in enumerate(names)
        }
    sizes = (
        ()
        if is_regression
        else sum(np.bincount(each.train.y, minlength=len(labels)) for each in datasets.values())
    )
    notes = [
        f"{name}: {note}" if len(datasets) > 1 else note
        for name, each in datasets.items()
        for note in each.notes
    ]
    trial = first.train.take(np.unique(np.linspace(0, len(first.train) - 1, TRIAL_SAMPLES).astype(np.int64)))
    return DataSample(
        shape, labels, first.preparation, trial, trial, counts, tuple(np.ravel(sizes).tolist()), tuple(notes)
    )
