"""What a leaker has to work with: the model's code, members' final copies, and one member's data."""

import contextlib
import warnings
from pathlib import Path
from typing import Literal

import numpy as np
import safetensors.torch
import torch
from torch import nn

from fedcip.provisioning.members import founder_settings
from fedcip_client import training
from fedcip_client.data.batches import loader_of, logits, split
from fedcip_client.data.datasets import Samples
from fedcip_client.hooks import Hooks, extend_import_path
from fedcip_client.models import build_model
from fedcip_client.task import choose_device, load_data
from fedcip_client.weights import load_into, weights_of
from fedcip_common.config.models import Config
from fedcip_common.errors import InputError
from fedcip_common.kit.kits import FIXED_FILE, OwnerKit
from fedcip_common.model.layout import Weights
from fedcip_common.watermark.fingerprints import Fingerprints, Pattern
from fedcip_tracer.evidence import Evidence

ADAM_RATE = 1e-3


class Attacker:
    """Works from the owner's kit, so it needs no member's help."""

    def __init__(self, kit: OwnerKit, evidence: Evidence, config: Config, leaker: str, seed: int) -> None:
        history = evidence.ledger.history
        if evidence.owners_copy is None or not history.is_trained:
            raise InputError(
                "There is no trained model to attack: no round is done, or its checkpoint is missing."
            )
        self.terms, self.rng = kit.terms, np.random.default_rng(seed)
        self._evidence, self._owners_copy = evidence, evidence.owners_copy
        self.marked_positions = evidence.marked_positions.ravel()
        self._fixed = safetensors.torch.load_file(kit.folder / FIXED_FILE)

        founders = len(config.federation.clients)
        settings = founder_settings(config, history.members[leaker].region % founders)
        extend_import_path(settings.import_path)
        self._device, self._hooks = choose_device("auto"), Hooks.of(settings)
        self._model = self._new_model()
        self._own_data = load_data(self.terms, settings, leaker)[0]
        self._test = load_data(self.terms, settings.model_copy(update={"share": None}), leaker)[1]
        self.example = None
        """One input, if the model is a classifier of plain tensors. Export and distillation need that."""
        with contextlib.suppress(InputError):
            inputs, labels = split(next(iter(loader_of(self._own_data, 2, self._model))), self._model)
            if isinstance(inputs, torch.Tensor) and labels.ndim == 1 and not labels.is_floating_point():
                self.example = inputs[:1]

    def final_copy(self, client: str) -> Weights:
        """What the server sent this member, or would send if the run ended now."""
        history = self._evidence.ledger.history
        if not self.terms.watermark.fingerprint:
            return {name: values.copy() for name, values in self._owners_copy.items()}
        fingerprints = Fingerprints(self._evidence.secret.fingerprint_key, self.terms.layout)
        pattern = Pattern(client, None, history.branch)
        return fingerprints.applied(self._owners_copy, pattern, (history.final or history.head).levels)

    def loaded(self, weights: Weights) -> nn.Module:
        load_into(self._model, self.terms.layout, weights, self._fixed)
        return self._model

    def accuracy(self, weights: Weights) -> float | None:
        return training.accuracy(self.loaded(weights), self._test, self._hooks)

    def fine_tune(self, weights: Weights, optimizer: Literal["sgd", "adam"], epochs: int) -> Weights:
        """At the federation's learning rate if this is its optimiser, and otherwise at a usual one."""
        settings = self.terms.training
        usual = ADAM_RATE if optimizer == "adam" else 10 * ADAM_RATE
        rate = settings.learning_rate if optimizer == settings.optimizer else usual
        changes = {"optimizer": optimizer, "learning_rate": rate, "epochs": epochs}
        torch.manual_seed(int(self.rng.integers(2**32)))
        training.train(
            self.loaded(weights), self._own_data, settings.model_copy(update=changes), self.rng, self._hooks
        )
        return weights_of(self._model, self.terms.layout)

    def distil(self, weights: Weights, epochs: int) -> Weights:
        """Train a new model on this one's predictions for the leaker's samples."""
        teacher = self.loaded(weights).eval()
        batches = [
            split(batch, teacher)[0]
            for batch in loader_of(self._own_data, training.EVALUATION_BATCH, teacher)
        ]
        with torch.no_grad():
            labels = torch.cat([logits(teacher, inputs).argmax(1) for inputs in batches])
        x = torch.cat([inputs for inputs in batches if isinstance(inputs, torch.Tensor)]).cpu()
        labelled = Samples((x.float() if x.is_floating_point() else x).numpy(), labels.cpu().numpy())
        torch.manual_seed(int(self.rng.integers(2**32)))
        student = self._new_model()
        training.train(student, labelled, self.terms.training.model_copy(update={"epochs": epochs}), self.rng)
        return weights_of(student, self.terms.layout)

    def export_onnx(self, weights: Weights, path: Path) -> None:
        """In evaluation mode, which folds BatchNorm into the layer before it."""
        model = self.loaded(weights).eval()
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(model, (self.example,), path, dynamo=False)

    def _new_model(self) -> nn.Module:
        return build_model(self.terms.model, self.terms.sample_shape, len(self.terms.labels)).to(self._device)
