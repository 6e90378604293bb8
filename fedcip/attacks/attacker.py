"""What a leaker has to work with: the model's code, the models that it was sent, and its own data."""

import contextlib
import warnings
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors.torch
import torch
from torch import nn

from fedcip.plaintext import Plaintext
from fedcip_client import training
from fedcip_client.data.batches import Inputs, Loaded, loader_of, logits, split
from fedcip_client.hooks import Context
from fedcip_client.strength import BASE
from fedcip_client.weights import weights_of
from fedcip_common.config.models import Config
from fedcip_common.errors import InputError
from fedcip_common.kit.kits import OwnerKit
from fedcip_common.model.layout import Weights
from fedcip_common.watermark.fingerprints import Fingerprints, Pattern
from fedcip_common.watermark.stamp import stamped
from fedcip_tracer.evidence import Evidence

ADAM_RATE = 1e-3
OBSERVED_BATCHES = 8


class Attacker(Plaintext):
    """Works from the owner's kit, so it needs no member's help."""

    def __init__(self, kit: OwnerKit, evidence: Evidence, config: Config, leaker: str, seed: int) -> None:
        history = evidence.ledger.history
        if evidence.owners_copy is None or not history.is_trained:
            raise InputError(
                "There is no trained model to attack: no round is done, or its checkpoint is missing."
            )
        super().__init__(kit, history, config, "auto")
        self.leaker, self.rng, self._owners_copy = leaker, np.random.default_rng(seed), evidence.owners_copy
        self._fingerprints = Fingerprints(evidence.secret.fingerprint_key, self.terms.layout)
        self.history = history
        self.marked_positions = evidence.marked_positions.ravel()
        self.fresh = weights_of(self._model, self.terms.layout)
        """As the factory makes them."""
        self.example: Inputs | None = None
        """One batch, if the model is a classifier. Export and distillation need that."""
        with contextlib.suppress(InputError):
            inputs, labels = split(next(iter(self._batches(2))), self._model)
            if labels.ndim == 1 and not labels.is_floating_point():
                self.example = inputs

    @cached_property
    def base(self) -> Weights:
        """The carriers before training, as far as a member knows them: zero where they started at random."""
        carriers = (tensor.name for tensor in self.terms.layout.carriers)
        return {name: self.fresh[name] * (BASE + name in self.fixed) for name in carriers}

    def final_copy(self, client: str) -> Weights:
        """What this member keeps, or would keep if the run ended now."""
        weights = self._sent(Pattern(client, None, self._history.branch))
        return weights | stamped(self.terms.layout, weights) if self.terms.watermark.fingerprint else weights

    def deliveries(self, last: int | None = None) -> list[Weights]:
        """Those for training, if a simulation has kept them. Otherwise the owner's copy stands in for each
        round's model, with that delivery's pattern."""
        if kept := sorted(
            self._kit.folder.parent.joinpath("clients", self.leaker, "received").glob("round-*")
        ):
            names = [tensor.name for tensor in self.terms.layout.packed]
            states = map(safetensors.torch.load_file, kept[-last if last else 0 :])
            return [{name: state[name].float().numpy() for name in names} for state in states]
        sent = [each for each in self._history.deliveries if each.client == self.leaker and each.round]
        return [
            self._sent(Pattern(self.leaker, each.checkpoint, each.branch))
            for each in sent[-last if last else 0 :]
        ]

    def _sent(self, pattern: Pattern) -> Weights:
        if not self.terms.watermark.fingerprint:
            return {name: values.copy() for name, values in self._owners_copy.items()}
        levels = (self._history.final or self._history.head).levels
        return self._fingerprints.applied(self._owners_copy, pattern, levels)

    def whole(self, weights: Weights) -> Weights:
        """With the frozen tensors."""
        frozen = (tensor.name for tensor in self.terms.layout.tensors if tensor.role == "fixed")
        return {
            n: self.fixed[n].float().numpy() for n in frozen if self.fixed[n].is_floating_point()
        } | weights

    def fine_tune(self, weights: Weights, optimizer: Literal["sgd", "adam"] | None, epochs: int) -> Weights:
        """At the federation's learning rate if this is its optimiser, and otherwise at a usual one."""
        changes: dict[str, Any] = {"epochs": epochs}
        if optimizer not in (None, self.settings.training.optimizer):
            changes |= {
                "optimizer": optimizer,
                "learning_rate": ADAM_RATE * (1 if optimizer == "adam" else 10),
            }
        torch.manual_seed(int(self.rng.integers(2**32)))
        return self.trained(weights, self._own_context(changes), self.rng)

    def distil(self, weights: Weights, epochs: int) -> Weights:
        """Train the factory's model on this one's predictions for the leaker's samples."""
        teacher, labelled = self.loaded(weights).eval(), _Labelled()
        for batch in self._batches(self.settings.training.batch_size):
            inputs = split(batch, teacher)[0]
            with torch.no_grad():
                labels = logits(teacher, inputs).argmax(1)
            labelled.append(inputs | {"labels": labels} if isinstance(inputs, dict) else (inputs, labels))
        torch.manual_seed(int(self.rng.integers(2**32)))
        student = self.new_model()
        training.train(student, Loaded(labelled), self._own_context({"epochs": epochs}), self.rng)
        return weights_of(student, self.terms.layout)

    def input_moments(self, weights: Weights) -> Weights:
        """For the weight of each linear layer and convolution: the second moments of its input channels."""
        model, moments = self.loaded(weights).eval(), dict[str, torch.Tensor]()
        names = {module: f"{name}.weight" for name, module in model.named_modules()}

        def observe(module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
            rows = (inputs[0].movedim(1, -1) if isinstance(module, nn.Conv2d) else inputs[0]).flatten(0, -2)
            moments[names[module]] = moments.get(names[module], 0) + rows.float().T @ rows.float()

        with contextlib.ExitStack() as hooks, torch.no_grad():
            for module, name in names.items():
                if isinstance(module, nn.Linear | nn.Conv2d) and name in self.base:
                    hooks.enter_context(module.register_forward_pre_hook(observe))
            for batch, _ in zip(self._batches(64), range(OBSERVED_BATCHES), strict=False):
                logits(model, split(batch, model)[0])
        return {
            name: each.cpu().numpy() for name, each in moments.items() if len(each) == weights[name].shape[1]
        }

    def export_onnx(self, weights: Weights, path: Path) -> None:
        """In evaluation mode, which folds BatchNorm into the layer before it."""
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(self.loaded(weights).eval(), (self.example,), path, dynamo=False)

    def _own_context(self, changes: dict[str, Any]) -> Context:
        return self.context(
            self.leaker, self.settings.training.model_copy(update=changes | {"proximal_mu": 0})
        )

    def _batches(self, size: int) -> Any:
        return loader_of(self.data(self.leaker)[0], size, self._model, self.rng)


class _Labelled(list[object]):
    dataset = range(1)
