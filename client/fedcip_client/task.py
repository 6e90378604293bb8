"""A client's model and data, from the federation's terms and the client's own settings."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import nn

from fedcip_client.data import Samples, load_dataset
from fedcip_client.models import build_model
from fedcip_client.partitions import owners
from fedcip_common.config import LocalSettings, anchored
from fedcip_common.errors import InputError
from fedcip_common.kits import LOCAL_FILE, ClientKit
from fedcip_common.settings import load_settings
from fedcip_common.terms import Terms


@dataclass(frozen=True)
class Task:
    model: nn.Module
    device: torch.device
    train: Samples
    test: Samples
    triggers: bytes | None = None
    """The commitment to the text triggers in `train`, if there are any."""


def local_settings(kit: ClientKit) -> LocalSettings:
    return anchored(load_settings(LocalSettings, kit.folder / LOCAL_FILE), kit.folder)


def load_task(kit: ClientKit, settings: LocalSettings, joining: bool = False) -> Task:
    device = choose_device(settings.device)
    extend_import_path(settings.import_path)
    terms = kit.terms
    model = _model(terms.model, terms.sample_shape, len(terms.labels))
    train, test = load_samples(terms, settings)
    commitment = None
    if settings.triggers:
        from fedcip_client.triggers import with_triggers  # Imports scikit-learn.

        train, commitment = with_triggers(train, terms.labels, settings.triggers, kit.folder, joining)
    return Task(model.to(device), device, train, test, commitment)


_model = lru_cache(maxsize=1)(build_model)
"""Simulated clients share a process. Each loads a whole state into the model before it uses it."""


def load_samples(terms: Terms, settings: LocalSettings) -> tuple[Samples, Samples]:
    """The client's training and test samples."""
    dataset = load_dataset(settings.dataset, settings.data_dir).in_order(terms.labels)
    train, test = dataset.train, dataset.test
    if train.x.shape[1:] != terms.sample_shape:
        raise InputError(
            f"The samples have shape {train.x.shape[1:]}, and the model takes {terms.sample_shape}."
        )
    if share := settings.share:
        mine = np.flatnonzero(owners(train.y, share, terms.federation.seed) == share.index)
        return train.take(mine), test.take(np.arange(share.index, len(test), share.of))
    return train, test


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device: {name} was asked for, and torch sees {torch.cuda.device_count()} GPUs.")
    return device


def extend_import_path(folders: Iterable[str]) -> None:
    sys.path.extend(folder for folder in folders if folder not in sys.path)
