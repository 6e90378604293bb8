"""A client's model and data, from the federation's terms and the client's own settings."""

import logging
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import nn

from fedcip_client.data.batches import Data, Loaded
from fedcip_client.data.datasets import Dataset, Samples, load_dataset
from fedcip_client.data.partitions import owners
from fedcip_client.data.reading import Reading
from fedcip_client.hooks import Client, Hooks
from fedcip_client.known_answer import check_known_answer
from fedcip_client.models import build_model
from fedcip_common.config.models import LocalSettings, Share
from fedcip_common.errors import InputError
from fedcip_common.kit.kits import FIXED_FILE, KNOWN_ANSWER_FILE, ClientKit, OwnerKit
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


def load_task(kit: ClientKit, settings: LocalSettings, joining: bool = False) -> Task:
    device, terms, model = choose_device(settings.device), kit.terms, load_model(kit, settings)
    train, test = load_data(kit, settings, kit.secrets.name)
    commitment = None
    if settings.triggers:
        from fedcip_client.data.triggers import with_triggers  # Imports scikit-learn.

        train, commitment = with_triggers(train, terms.labels, settings.triggers, kit.folder, joining)
    return Task(model.to(device), train, test, Hooks.of(settings), commitment)


def load_model(kit: ClientKit, settings: LocalSettings) -> nn.Module:
    """Simulated clients share a process and a model. Each loads a whole state into it before it uses it."""
    extend_import_path(settings.import_path)
    if kit.secrets.terms not in _models:
        terms, answer = kit.terms, kit.folder / KNOWN_ANSWER_FILE
        model = build_model(terms.model, terms.sample_shape, len(terms.labels))
        if answer.exists():
            check_known_answer(
                answer, model, terms.layout, safetensors.torch.load_file(kit.folder / FIXED_FILE)
            )
        _models.clear()
        _models[kit.secrets.terms] = model
    return _models[kit.secrets.terms]


_models: dict[bytes, nn.Module] = {}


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
    if not settings.dataset:
        raise InputError(f"The kit of {name} names no data. Give --data, or set dataset in its client.toml.")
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
def _gpu_fault(device: str) -> str | None:
    """Torch also sees cards that are too old for its kernels."""
    try:
        torch.ones(1, device=device).sum().item()
    except RuntimeError as error:
        return (
            f"The GPU cannot run this build of torch ({str(error).splitlines()[0]}). Install one for an "
            "older CUDA"
        )
    return None


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() and not _gpu_fault("cuda") else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device: {name} was asked for, and torch sees {torch.cuda.device_count()} GPUs.")
    if device.type == "cuda" and (fault := _gpu_fault(name)):
        raise InputError(f"device: {fault}")
    return device


def describe_device(name: str) -> str:
    """And why `auto` has passed a GPU over."""
    if (device := choose_device(name)).type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    if name == "auto" and torch.cuda.is_available():
        return f"cpu. {_gpu_fault('cuda')}"
    if name == "auto" and Path("/dev/nvidiactl").exists():
        build = (
            f"needs a driver for CUDA {torch.version.cuda}" if torch.version.cuda else "is for the CPU alone"
        )
        return f"cpu. This host has an NVIDIA GPU, and this build of torch {build}"
    return "cpu"
