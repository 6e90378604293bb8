"""A federation's model and data with no encryption, mark or fingerprint, to measure protection against."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np
import safetensors.numpy
import safetensors.torch
from torch import nn

from fedcip.provisioning.members import founder_settings
from fedcip_client import figures, training
from fedcip_client.data.batches import Data
from fedcip_client.hooks import Context, Hooks
from fedcip_client.member import batch_order
from fedcip_client.models import build_model
from fedcip_client.task import choose_device, load_data
from fedcip_client.weights import flat_of, load_into, travelling, weights_of, with_server_rate
from fedcip_common.config.models import Config
from fedcip_common.config.steering import Steering, Training
from fedcip_common.kit.kits import FIXED_FILE, INITIAL_FILE, OwnerKit
from fedcip_common.ledger.history import History
from fedcip_common.ledger.records import Round
from fedcip_common.model.layout import Weights
from fedcip_common.references import extend_import_path


class Plaintext:
    """Works from the owner's kit, and the data that the settings name."""

    def __init__(self, kit: OwnerKit, history: History, config: Config, device: str) -> None:
        self._kit, self._history, self._config, self.terms = kit, history, config, kit.terms
        extend_import_path(config.task.import_path)
        self._device, self.hooks = choose_device(device), Hooks.of(founder_settings(config, 0))
        self.settings = kit.terms.steering(history)
        self.fixed = safetensors.torch.load_file(kit.folder / FIXED_FILE)
        self._model = self.new_model()

    def data(self, member: str, whole: bool = False) -> tuple[Data, Data]:
        """For training and for testing. `whole` asks for all of a data set that the members split.

        Loaders are made anew each time, as a client's are, so that they shuffle alike.
        """
        founders = len(self._config.federation.clients)
        settings = founder_settings(self._config, self._history.members[member].region % founders)
        return load_data(self._kit, settings.model_copy(update={"share": None} if whole else {}), member)

    def new_model(self) -> nn.Module:
        return build_model(self.terms.model, self.terms.sample_shape, len(self.terms.labels)).to(self._device)

    def loaded(self, weights: Weights) -> nn.Module:
        """`weights` may replace frozen tensors too."""
        fixed = {name: values for name, values in self.fixed.items() if name not in weights}
        load_into(self._model, self.terms.layout, weights, fixed)
        return self._model

    def metrics(self, weights: Weights, tests: Sequence[Data]) -> dict[str, float]:
        """The means over these test sets, weighted by samples."""
        model, declared, reports = self.loaded(weights), self.settings.evaluation, defaultdict(list)
        context = self.context(next(iter(self._history.members)), self.settings.training)
        for data in filter(len, tests):
            found = figures.of_evaluation(
                training.evaluate(model, data, self._given(context), self.hooks), declared
            )
            for name, value in figures.sendable(found, declared.names).items():
                reports[name].append((value, len(data)))
        order = dict.fromkeys(name for name in (*declared.monitorable, *declared.names) if name in reports)
        return {name: fmean(*zip(*reports[name], strict=True)) for name in order}

    def accuracy(self, weights: Weights, tests: Sequence[Data]) -> float | None:
        """Or whichever metric is monitored."""
        return next(iter(self.metrics(weights, tests).values()), None)

    def context(self, member: str, settings: Training) -> Context:
        return replace(Context.of(self._kit, member, settings), round=1)

    def trained(self, weights: Weights, context: Context, order: np.random.Generator) -> Weights:
        model = self.loaded(weights)
        training.train(model, self.data(context.client)[0], self._given(context), order, self.hooks)
        return weights | weights_of(model, self.terms.layout)

    def fedavg(self, history: History) -> Weights:
        """With the run's first model, cohorts, settings and batches, up to its final model."""
        initial = safetensors.numpy.load_file(self._kit.folder / INITIAL_FILE)
        weights = {tensor.name: initial[tensor.name] for tensor in self.terms.layout.packed}
        for record in _applied(history):
            counts = {name: len(self.data(name)[0]) for name in record.uploads}
            total = {name: np.zeros_like(values) for name, values in weights.items()}
            for member, count in counts.items():
                for name, values in self._in_round(weights, member, record, history).items():
                    total[name] += np.float32(count / sum(counts.values())) * values
            rate = self._settings_of(record, history).training.server_learning_rate
            weights = with_server_rate(self.terms.layout, weights, total, rate)
        return weights

    def alone(self, member: str, history: History) -> Weights:
        """From the factory's model, with the federation's settings in each round."""
        weights = weights_of(self.new_model(), self.terms.layout)
        for record in _applied(history):
            weights = self._in_round(weights, member, record, history)
        return weights

    def _in_round(self, weights: Weights, member: str, record: Round, history: History) -> Weights:
        settings = self._settings_of(record, history)
        context = replace(self.context(member, settings.training), config=record.config)
        order = batch_order(self.terms.federation.seed, member, record.round)
        return self.trained(weights, context.in_round(record.round, settings.rounds), order)

    def _settings_of(self, record: Round, history: History) -> Steering:
        amendment = history.amendment_of.get(record.round)
        return amendment.settings if amendment else self.terms.steering()

    def _given(self, context: Context) -> Context:
        """With what the model now holds as the weights received."""
        held = {name: each.clone() for name, each in flat_of(self._model, self.terms.layout).items()}
        return replace(context, received=travelling(self._model, held))


def _applied(history: History) -> list[Round]:
    last = (history.final or history.head).number
    return [each for each in history.rounds if each.checkpoint and each.checkpoint.number <= last]
