"""A user's own code, named as `package.module:function` in a kit."""

import pkgutil
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from fedcip_common.config.models import LocalSettings
from fedcip_common.errors import InputError

Loader = Iterable[Any]
"""Anything that yields batches each time it is iterated, such as a DataLoader."""


@dataclass(frozen=True)
class Client:
    """Who is asking for its data."""

    name: str
    index: int
    count: int
    """In an experiment, this client is number `index` of `count`. On data of its own it is 0 of 1."""
    data_dir: Path | None
    """From its `client.toml`."""


LoadersFunction = Callable[[Client], tuple[Loader, Loader | None]]
TrainFunction = Callable[[nn.Module, Loader, torch.optim.Optimizer, torch.device], object]
EvaluateFunction = Callable[[nn.Module, Loader, torch.device], float]
OptimizerFunction = Callable[[list[nn.Parameter]], torch.optim.Optimizer]


@dataclass(frozen=True)
class Hooks:
    """What replaces the built-in loops."""

    train: TrainFunction | None = None
    evaluate: EvaluateFunction | None = None

    @classmethod
    def of(cls, settings: LocalSettings) -> Self:
        return cls(
            resolve("task.train", settings.train) if settings.train else None,
            resolve("task.evaluate", settings.evaluate) if settings.evaluate else None,
        )


def resolve(setting: str, reference: str) -> Callable[..., Any]:
    try:
        function: Callable[..., Any] = pkgutil.resolve_name(reference)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"{setting}: cannot import {reference!r}: {error}.") from error
    if not callable(function):
        raise InputError(f"{setting}: {reference} is no function.")
    return function


def extend_import_path(folders: Iterable[str]) -> None:
    sys.path.extend(folder for folder in folders if folder not in sys.path)
