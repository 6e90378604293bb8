"""The training loop that both models share."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import ceil, inf
from typing import Any

import torch

from fedcip_common.errors import InputError
from fedcip_textwm.labels import classes_of

Progress = Callable[[int, float], None]
"""Told the number and the mean loss of each epoch as it ends."""


@dataclass(frozen=True)
class Recipe:
    epochs: int
    learning_rate: float
    batch_size: int
    epsilon: float = 1e-8

    def __post_init__(self) -> None:
        for name in ("epochs", "learning_rate", "batch_size"):
            if not 0 < getattr(self, name) < inf:
                raise InputError(f"{name.replace('_', '-')} must be above 0, not {getattr(self, name)}.")


def targets_of(labels: Iterable[Any], classes: tuple[str, ...] | None = None) -> torch.Tensor:
    """Each label's index among `classes`, which default to the labels' own."""
    names = [str(label) for label in labels]
    indices = {name: index for index, name in enumerate(classes or classes_of(names))}
    if unknown := sorted(set(names) - set(indices)):
        raise InputError(f"The label {unknown[0]!r} is not among the model's classes {list(indices)}.")
    return torch.tensor([indices[name] for name in names], dtype=torch.int64)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch, and give the caller's generator back afterwards."""
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(seed)
        yield


def fit(
    model: torch.nn.Module,
    logits: Callable[[torch.Tensor], torch.Tensor],
    targets: torch.Tensor,
    recipe: Recipe,
    progress: Progress | None = None,
) -> None:
    """Train with Adam, warming up for a tenth of the steps and then slowing. `logits` takes row numbers."""
    steps = recipe.epochs * ceil(len(targets) / recipe.batch_size)
    optimizer = torch.optim.Adam(model.parameters(), recipe.learning_rate, eps=recipe.epsilon, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1) / steps, 1 - step / steps)
    )
    model.train()
    for epoch in range(1, recipe.epochs + 1):
        total = 0.0
        for rows in torch.randperm(len(targets)).split(recipe.batch_size):
            optimizer.zero_grad()
            output = logits(rows).float()
            loss = torch.nn.functional.cross_entropy(output, targets[rows].to(output.device))
            if not loss.isfinite():
                raise InputError(f"Training diverged in epoch {epoch}. Lower the learning rate.")
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.item() * len(rows)
        if progress:
            progress(epoch, total / len(targets))
    model.eval()
