"""A client's model and data, from the federation's terms and the client's own settings."""

import logging
import warnings
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import nn

from fedcip_client.data.batches import Data, Loaded
from fedcip_client.data.datasets import Dataset, Samples, load_dataset
from fedcip_client.data.partitions import owners
from fedcip_client.data.reading import Reading
from fedcip_client.hooks import Client, Hooks
from fedcip_client.models import build_model
from fedcip_common.config.loading import load_settings
from fedcip_common.config.models import LocalSettings, Share, anchored
from fedcip_common.errors import InputError
from fedcip_common.kit.kits import LOCAL_FILE, ClientKit, OwnerKit
from fedcip_common.references import extend_import_path, resolve, users_code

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
    train, test = load_data(kit, settings, kit.secrets.name)
    commitment = None
    if settings.triggers:
        from fedcip_client.data.triggers import with_triggers  # Imports scikit-learn.

        train, commitment = with_triggers(train, terms.labels, settings.triggers, kit.folder, joining)
    return Task(model.to(device), train, test, Hooks.of(settings), commitment)


_model = lru_cache(maxsize=1)(build_model)
"""Simulated clients share a process. Each loads a whole state into the model before it uses it."""


@cache
def _dataset(name: str, data_dir: str | None, reading: Reading) -> Dataset:
    """Read once a run. Between them, simulated clients hold the federation's data, however it is split."""
    dataset = load_dataset(name, data_dir, reading)
    for note in dataset.notes:
        logging.getLogger(__name__).info(note)
    return dataset


def load_data(kit: ClientKit | OwnerKit, settings: LocalSettings, name: str) -> tuple[Data, Data]:
    """The client's training and test data."""
    terms = kit.terms
    if settings.loaders:
        return own_loaders(settings.loaders, settings, name)
    dataset = _dataset(settings.dataset, settings.data_dir, Reading.of(terms, kit.preparation, settings))
    if (shape := dataset.train.x.shape[1:]) != terms.sample_shape:
        raise InputError(f"The samples have shape {shape}, and the model takes {terms.sample_shape}.")
    return share_of(dataset.in_order(terms.labels), settings.share, terms.federation.seed)


def share_of(dataset: Dataset, share: Share | None, seed: int) -> tuple[Samples, Samples]:
    train, test = dataset.train, dataset.test
    if not share:
        return train, test
    mine = np.flatnonzero(owners(train.y, share, seed) == share.index)
    return train.take(mine), test.take(np.arange(share.index, len(test), share.of))


def own_loaders(reference: str, settings: LocalSettings, name: str) -> tuple[Data, Data]:
    index, count = (settings.share.index, settings.share.of) if settings.share else (0, 1)
    client = Client(name, index, count, Path(settings.data_dir) if settings.data_dir else None)
    with users_code(f"task.loaders fails for {name}"):
        loaders = resolve("task.loaders", reference)(client)
    if not isinstance(loaders, tuple) or len(loaders) != 2:
        raise InputError(
            f"task.loaders: {reference} must return a training loader, and a test loader or None."
        )
    if not len(Loaded(loaders[0])):
        raise InputError(f"task.loaders: {reference} gives {name} no training samples, or no whole batch.")
    return Loaded(loaders[0]), NO_SAMPLES if loaders[1] is None else Loaded(loaders[1])


@cache
def _runs_on_gpu() -> bool:
    """Torch also sees cards that are too old for its kernels."""
    try:
        return bool(torch.ones(1, device="cuda").sum())
    except RuntimeError as error:
        warnings.warn(f"The GPU cannot run this build of torch, so the CPU is used: {error}", stacklevel=1)
        return False


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() and _runs_on_gpu() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device: {name} was asked for, and torch sees {torch.cuda.device_count()} GPUs.")
    return device
