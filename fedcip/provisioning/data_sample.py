"""What the owner needs to know of the data: its shape, its labels, and some samples to try the model on."""

from dataclasses import dataclass

import numpy as np

from fedcip.provisioning.members import founder_settings
from fedcip_client.data.batches import Data
from fedcip_client.data.datasets import Dataset, load_dataset
from fedcip_client.data.partitions import owners
from fedcip_client.task import own_loaders
from fedcip_common.config.models import Config
from fedcip_common.errors import InputError
from fedcip_common.kit.terms import Terms
from fedcip_textwm.labels import classes_of

TRIAL_SAMPLES = 256


@dataclass(frozen=True)
class DataSample:
    sample_shape: tuple[int, ...]
    labels: tuple[str, ...]
    columns: tuple[str, ...]
    trial: Data
    """Training data of the first client."""
    test: Data


def sample_data(config: Config, before: Terms | None = None) -> DataSample:
    """A successor's outputs and inputs mean what they did `before`, whatever order its data has."""
    task, first = config.task, founder_settings(config, 0)
    if before and before.labels:
        if task.labels and tuple(task.labels) != before.labels:
            raise InputError(f"task.labels must be those of the predecessor: {', '.join(before.labels)}.")
        task = task.model_copy(update={"labels": list(before.labels)})
    if task.labels and len(set(task.labels)) < len(task.labels):
        raise InputError("task.labels: a label is listed twice.")
    if task.loaders:
        if ":" not in task.model:
            raise InputError(
                "task.loaders needs a model of your own: set task.model to package.module:factory."
            )
        return DataSample(
            (), tuple(task.labels or ()), (), *own_loaders(task.loaders, first, config.federation.clients[0])
        )

    dataset = _load(config, 0)
    if before:
        dataset = dataset.with_columns(before.columns)
    if first.share:
        owners(dataset.train.y, first.share, config.federation.seed)
    labels = tuple(task.labels or dataset.labels)
    if task.is_per_client and not task.labels:  # No one client need have every class.
        others = (_load(config, index).labels for index in range(1, len(config.federation.clients)))
        labels = classes_of(set(labels).union(*others), fewest=1)
    train = dataset.in_order(labels).train
    trial = train.take(np.unique(np.linspace(0, len(train) - 1, TRIAL_SAMPLES).astype(np.int64)))
    return DataSample(train.x.shape[1:], labels, dataset.columns, trial, trial)


def _load(config: Config, index: int) -> Dataset:
    settings, side = founder_settings(config, index), config.task.image_size
    return load_dataset(settings.dataset, settings.data_dir, (side, side) if side else None)
