"""A short round on a copy of the first model, with the user's own loader and functions."""

import copy
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from fedcip.provisioning.data_sample import DataSample
from fedcip.provisioning.members import server_settings
from fedcip_client import figures, training
from fedcip_client.data.batches import Data, Loaded, loader_of
from fedcip_client.hooks import Context, Hooks
from fedcip_client.member import RefusalError, within_range
from fedcip_client.sensitivity import Call, recorded_calls
from fedcip_client.weights import changed, fixed_of, flat_of, load_into, serialise
from fedcip_common.ckks.ciphertext import Ciphertext
from fedcip_common.ckks.secret import CkksKey
from fedcip_common.config.models import Config
from fedcip_common.errors import InputError
from fedcip_common.model.layout import Layout
from fedcip_common.references import users_code

BATCHES, SECONDS = 8, 2.0
"""A loader ends after so many batches, or so long after its first."""
MOST_CALLS = 200
"""Of the model, in a loop that makes a loader of its own."""
MOST_BLOCKS = 32
"""So many are encrypted."""


class _Enough(BaseException):
    """It passes through a user's `except Exception`."""


@dataclass
class Trial:
    """Nothing raises. What fails is added to `problems`, so that the user sees them all at once."""

    config: Config
    data: DataSample
    hooks: Hooks
    model: nn.Module
    """The copy."""
    calls: list[Call] = field(default_factory=list)
    moved: list[str] = field(default_factory=list)
    """The tensors that it has changed."""
    metrics: dict[str, float] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def train(self, first: nn.Module) -> None:
        """As a member would: evaluate, and then train."""
        self._evaluate(context := self._context(first))
        declared = self.config.evaluation
        with recorded_calls(self.model) as self.calls, self._noting("Training fails"), _cut_short(self.model):
            loader = _short(self.data.trial, context.settings.batch_size, self.model)
            result = training.train(self.model, loader, context, np.random.default_rng(0), self.hooks)
            self._check_names("train-metrics", figures.of_training(result, declared), declared.train_metrics)
        del self.calls[1:]
        with self._noting("Training fails"):
            self._try_a_lone_sample()
        self.moved = changed(self.model, first.state_dict())

    def send(self, first: nn.Module, layout: Layout) -> None:
        """The trained copy, through encryption and back into a model, which must then still work."""
        with self._noting("A model that has been sent fails"):
            try:
                trained, _ = within_range(layout, flat_of(self.model, layout))
            except RefusalError as refusal:
                raise InputError(
                    f"{refusal.detail} Scale the data, or lower training.learning-rate."
                ) from None
            key = CkksKey.generate()
            steps = layout.to_steps({name: each.numpy() for name, each in trained.items()})
            blocks = layout.blocks[:MOST_BLOCKS]
            steps[: blocks[-1].stop] = key.decrypt(Ciphertext.of(key.encrypt(steps, blocks)), blocks)
            load_into(self.model, layout, layout.from_steps(steps), fixed_of(first, layout))
            self._evaluate(self._context(first))
            if len(layout.blocks) <= MOST_BLOCKS:
                serialise(self.model.state_dict())

    def _context(self, first: nn.Module) -> Context:
        config, target = self.config, self.data.preparation and self.data.preparation.target
        given = config.server.train_config
        if config.server.strategy:
            from fedcip_server.app import first_config  # Imports Flower.

            given = first_config(server_settings(config))
        context = Context(
            config.federation.clients[0],
            config.training,
            first.state_dict(),
            config=given,
            labels=self.data.labels,
        )
        is_regression = config.task.objective == "regression" or target
        context = replace(
            context,
            objective="regression" if is_regression else "classification",
            target_scale=target.scale if target else 1,
        )
        return context.in_round(1, config.federation.rounds)

    def _evaluate(self, context: Context) -> None:
        declared = self.config.evaluation
        with self._noting("Evaluation fails"):
            if len(self.data.test):
                loader = _short(self.data.test, training.EVALUATION_BATCH, self.model)
                self.metrics = figures.of_evaluation(
                    training.evaluate(self.model, loader, context, self.hooks), declared
                )
                self._check_names(
                    "metrics",
                    self.metrics,
                    declared.metrics or ([declared.monitor] if declared.monitor else None),
                )
                if kept := [
                    name for name in self.metrics if name not in declared.names and self.hooks.evaluate
                ]:
                    self.notes[:] = [
                        f"Not in evaluation.metrics, so they stay with each member: {', '.join(kept)}."
                    ]

    def _check_names(self, setting: str, found: dict[str, float], declared: list[str] | None) -> None:
        if missing := [name for name in declared or () if name not in found]:
            raise InputError(
                f"evaluation.{setting}: nothing gives {missing[0]!r}. There are {', '.join(found) or 'none'}."
            )

    def _try_a_lone_sample(self) -> None:
        """BatchNorm may refuse a last batch of one, which the short round need not have reached."""
        for name, data in zip(self.data.counts, self.data.loaders, strict=False):
            loader = data.loader if isinstance(data, Loaded) else None
            if (
                self.calls
                and isinstance(loader, DataLoader)
                and not loader.drop_last
                and len(data) % (loader.batch_size or 1) == 1
            ):
                try:
                    with torch.no_grad():
                        self.calls[0].of_first_sample().on(copy.deepcopy(self.model).train())
                except (
                    Exception
                ) as error:  # The model is the user's, and may not take such a cut batch at all.
                    if "more than 1 value per channel" in str(error):
                        raise InputError(
                            f"task.loaders: the last batch of {name} has one sample, on which BatchNorm "
                            "cannot train. Give the loader drop_last=True."
                        ) from None
                return

    @contextmanager
    def _noting(self, failing: str) -> Iterator[None]:
        try:
            with users_code(failing):
                yield
        except InputError as error:
            self.problems += [] if str(error) in self.problems else [str(error)]


def _short(data: Data, size: int, model: nn.Module) -> Loaded:
    """The same loader, with all its attributes, but for an early end. Later passes have one batch."""
    loader, ends, left = copy.copy(loader_of(data, size, model)), list[float](), iter(range(BATCHES - 1))
    kind = type(loader)

    def batches(self: Any) -> Iterator[Any]:
        for batch in kind.__iter__(self):
            yield batch
            ends.append(time.monotonic() + SECONDS)
            if next(left, None) is None or time.monotonic() > ends[0]:
                return

    with suppress(TypeError):  # Its class is built in.
        loader.__class__ = type(kind.__name__, (kind,), {"__iter__": batches})
    return Loaded(loader)


@contextmanager
def _cut_short(model: nn.Module) -> Iterator[None]:
    calls, deadline = iter(range(MOST_CALLS)), time.monotonic() + 10 * SECONDS

    def count(*_: object) -> None:
        if next(calls, None) is None or time.monotonic() > deadline:
            raise _Enough

    with ExitStack() as stack, suppress(_Enough):
        if not isinstance(model, torch.jit.ScriptModule):  # It takes no hooks.
            stack.enter_context(model.register_forward_hook(count))
        yield
