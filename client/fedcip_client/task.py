"""A client's model and data, from the federation's terms and the client's own settings."""

from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import nn

from fedcip_client.data.batches import Data, Loaded
from fedcip_client.data.datasets import Samples, load_dataset
from fedcip_client.data.partitions import owners
from fedcip_client.hooks import Client, Hooks, extend_import_path, resolve
from fedcip_client.models import build_model
from fedcip_common.config.loading import load_settings
from fedcip_common.config.models import LocalSettings, anchored
from fedcip_common.errors import InputError
from fedcip_common.kit.kits import LOCAL_FILE, ClientKit
from fedcip_common.kit.terms import Terms

NO_SAMPLES = Samples(np.empty((0, 0)), np.empty(0, np.int64))


@dataclass(frozen=True)
class Task:
    model: nn.Module
    train: Data
    test: Data
    hooks: Hooks
    triggers: bytes | None = None
    """The commitment to the text triggers in `train`, if there are any."""


def local_settings(kit: ClientKit) -> LocalSettings:
    return anchored(load_settings(LocalSettings, kit.folder / LOCAL_FILE), kit.folder)


def load_task(kit: ClientKit, settings: LocalSettings, joining: bool = False) -> Task:
    device = choose_device(settings.device)
    extend_import_path(settings.import_path)
    terms = kit.terms
    model = _model(terms.model, terms.sample_shape, len(terms.labels))
    train, test = load_data(terms, settings, kit.secrets.name)
    commitment = None
    if settings.triggers:
        from fedcip_client.data.triggers import with_triggers  # Imports scikit-learn.

        train, commitment = with_triggers(train, terms.labels, settings.triggers, kit.folder, joining)
    return Task(model.to(device), train, test, Hooks.of(settings), commitment)


_model = lru_cache(maxsize=1)(build_model)
"""Simulated clients share a process. Each loads a whole state into the model before it uses it."""
_dataset = cache(load_dataset)
"""Read once a run. Between them, simulated clients hold the federation's data, however it is split."""


def load_data(terms: Terms, settings: LocalSettings, name: str) -> tuple[Data, Data]:
    """The client's training and test data."""
    if settings.loaders:
        return own_loaders(settings.loaders, settings, name)
    shape = terms.sample_shape
    size = (shape[1], shape[2]) if len(shape) == 3 else None
    dataset = (
        _dataset(settings.dataset, settings.data_dir, size).in_order(terms.labels).with_columns(terms.columns)
    )
    train, test = dataset.train, dataset.test
    if train.x.shape[1:] != shape:
        raise InputError(f"The samples have shape {train.x.shape[1:]}, and the model takes {shape}.")
    if share := settings.share:
        mine = np.flatnonzero(owners(train.y, share, terms.federation.seed) == share.index)
        return train.take(mine), test.take(np.arange(share.index, len(test), share.of))
    return train, test


def own_loaders(reference: str, settings: LocalSettings, name: str) -> tuple[Data, Data]:
    index, count = (settings.share.index, settings.share.of) if settings.share else (0, 1)
    client = Client(name, index, count, Path(settings.data_dir) if settings.data_dir else None)
    loaders = resolve("task.loaders", reference)(client)
    if not isinstance(loaders, tuple) or len(loaders) != 2:
        raise InputError(
            f"task.loaders: {reference} must return a training loader, and a test loader or None."
        )
    if not len(Loaded(loaders[0])):
        raise InputError(f"task.loaders: {reference} gives {name} no training samples.")
    return Loaded(loaders[0]), NO_SAMPLES if loaders[1] is None else Loaded(loaders[1])


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device: {name} was asked for, and torch sees {torch.cuda.device_count()} GPUs.")
    return device
