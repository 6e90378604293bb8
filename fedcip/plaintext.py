"""A federation's model and data with no encryption, mark or fingerprint, to measure protection against."""

from collections.abc import Sequence

import numpy as np
import safetensors.numpy
import safetensors.torch
from torch import nn

from fedcip.provisioning.members import founder_settings
from fedcip_client import training
from fedcip_client.data.batches import Data
from fedcip_client.hooks import Hooks, extend_import_path
from fedcip_client.member import batch_order
from fedcip_client.models import build_model
from fedcip_client.task import choose_device, load_data
from fedcip_client.weights import load_into, weights_of
from fedcip_common.config.models import Config, Training
from fedcip_common.kit.kits import FIXED_FILE, INITIAL_FILE, OwnerKit
from fedcip_common.ledger.history import History
from fedcip_common.model.layout import Weights


class Plaintext:
    """Works from the owner's kit, and the data that the settings name."""

    def __init__(self, kit: OwnerKit, history: History, config: Config, device: str) -> None:
        self._kit, self._history, self._config, self.terms = kit, history, config, kit.terms
        extend_import_path(config.task.import_path)
        self._device, self.hooks = choose_device(device), Hooks.of(founder_settings(config, 0))
        self.fixed = safetensors.torch.load_file(kit.folder / FIXED_FILE)
        self._model = self.new_model()

    def data(self, member: str, whole: bool = False) -> tuple[Data, Data]:
        """For training and for testing. `whole` asks for all of a data set that the members split.

        Loaders are made anew each time, as a client's are, so that they shuffle alike.
        """
        founders = len(self._config.federation.clients)
        settings = founder_settings(self._config, self._history.members[member].region % founders)
        return load_data(self.terms, settings.model_copy(update={"share": None} if whole else {}), member)

    def new_model(self) -> nn.Module:
        return build_model(self.terms.model, self.terms.sample_shape, len(self.terms.labels)).to(self._device)

    def loaded(self, weights: Weights) -> nn.Module:
        """`weights` may replace frozen tensors too."""
        fixed = {name: values for name, values in self.fixed.items() if name not in weights}
        load_into(self._model, self.terms.layout, weights, fixed)
        return self._model

    def accuracy(self, weights: Weights, tests: Sequence[Data]) -> float | None:
        """The mean, weighted by samples as the server's is."""
        model, tests = self.loaded(weights), [each for each in tests if len(each)]
        scores = [training.accuracy(model, each, self.hooks) or 0.0 for each in tests]
        return float(np.average(scores, weights=[len(each) for each in tests])) if tests else None

    def trained(
        self, weights: Weights, member: str, settings: Training, order: np.random.Generator
    ) -> Weights:
        training.train(self.loaded(weights), self.data(member)[0], settings, order, self.hooks)
        return weights | weights_of(self._model, self.terms.layout)

    def fedavg(self, history: History) -> Weights:
        """With the run's first model, cohorts and batches."""
        initial = safetensors.numpy.load_file(self._kit.folder / INITIAL_FILE)
        weights = {tensor.name: initial[tensor.name] for tensor in self.terms.layout.packed}
        for record in (each for each in history.rounds if each.checkpoint):
            counts = {name: len(self.data(name)[0]) for name in record.uploads}
            total = {name: np.zeros_like(values) for name, values in weights.items()}
            for member, count in counts.items():
                for name, values in self._in_round(weights, member, record.round).items():
                    total[name] += np.float32(count / sum(counts.values())) * values
            weights = total
        return weights

    def alone(self, member: str, rounds: int) -> Weights:
        """From the factory's model, with the federation's settings in each round."""
        weights = weights_of(self.new_model(), self.terms.layout)
        for number in range(1, rounds + 1):
            weights = self._in_round(weights, member, number)
        return weights

    def _in_round(self, weights: Weights, member: str, number: int) -> Weights:
        order = batch_order(self.terms.federation.seed, member, number)
        return self.trained(weights, member, self.terms.training, order)
