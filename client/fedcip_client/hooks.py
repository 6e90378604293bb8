"""What a user's own functions are given."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch

from fedcip_common.config.models import LocalSettings
from fedcip_common.config.steering import Objective, RoundConfig, Training
from fedcip_common.kit.kits import ClientKit, OwnerKit
from fedcip_common.references import resolve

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


@dataclass(frozen=True)
class Context:
    """For a `train`, `evaluate` or `optimizer` function that has a parameter of this name."""

    client: str
    settings: Training
    """Its learning rate is this round's."""
    received: Mapping[str, torch.Tensor] = field(default_factory=dict, repr=False)
    """The tensors that travel, as they arrived, in float32 on the model's device. Do not change them."""
    round: int | None = None
    """None for the final copy."""
    rounds: int = 1
    epoch: int = 1
    config: RoundConfig = field(default_factory=dict)
    """From the server's strategy."""
    lr_factor: float = 1.0
    """What the schedule has multiplied the learning rate by."""
    labels: tuple[str, ...] = ()
    objective: Objective = "classification"
    target_scale: float = 1.0
    """In a regression on a table, the loaders' labels have been centred and divided by this."""

    @classmethod
    def of(cls, kit: ClientKit | OwnerKit, client: str, settings: Training) -> Self:
        target = kit.preparation and kit.preparation.target
        scale = target.scale if target else 1.0
        return cls(
            client, settings, labels=kit.terms.labels, objective=kit.terms.objective, target_scale=scale
        )

    def in_round(self, number: int, rounds: int) -> Self:
        factor = self.settings.lr_factor(number, rounds)
        settings = self.settings.model_copy(update={"learning_rate": factor * self.settings.learning_rate})
        return replace(self, settings=settings, round=number, rounds=rounds, lr_factor=factor)


LoadersFunction = Callable[[Client], tuple[Loader, Loader | None]]
TrainFunction = Callable[..., object]
"""Of the model, the loader, the optimiser and the device. It may return metrics."""
EvaluateFunction = Callable[..., object]
"""Of the model, the loader and the device."""
OptimizerFunction = Callable[..., torch.optim.Optimizer]
"""Of the parameters."""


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


def takes(function: Callable[..., object], parameter: str) -> bool:
    try:
        return parameter in inspect.signature(function, annotation_format=Format.FORWARDREF).parameters
    except ValueError, TypeError:  # It is built in, or compiled.
        return False


def call[T](function: Callable[..., T], context: Context, *arguments: object) -> T:
    """With the context, if it asks for that."""
    return function(*arguments, context=context) if takes(function, "context") else function(*arguments)
