"""The owner's copy as a stand-in for the suspect. It moves towards the suspect as answers come in."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from fedcip.probing.inputs import Batch
from fedcip.probing.sketches import SKETCH, folded, plain_calls
from fedcip_client.data.batches import Inputs, as_input, logits, tensors_in
from fedcip_common.errors import InputError
from fedcip_common.model.layout import Floats, Integers, Weights

Encode = Callable[[Any], Any]
"""From a list of texts or a tensor, to the model's input: a tensor, or a mapping of keyword arguments."""

Strengths = Mapping[str, float | torch.Tensor]

BATCH_VALUES = 2**21
MOST_ROWS = 256


class Margins(NamedTuple):
    """For each input, a weighted sum of a few of the model's outputs."""

    batch: Batch
    outputs: Integers
    factors: Floats

    @classmethod
    def between_best(cls, batch: Batch, logits: Floats) -> Margins:
        return cls(batch, leading(logits, 2), np.tile(np.array([1, -1], np.float32), (len(batch), 1)))

    def values(self, logits: Floats) -> Floats:
        return np.asarray((np.take_along_axis(logits, self.outputs, 1) * self.factors).sum(1))

    def part(self, rows: Any) -> Margins:
        return Margins(*(each[rows] for each in self))


def leading(logits: Floats, count: int) -> Integers:
    """The best outputs of each row, in order."""
    return torch.as_tensor(logits).topk(min(count, logits.shape[-1])).indices.numpy()


def as_given(batch: Batch) -> Any:
    """To a user's function: a list of texts, or a tensor. Pixels run from 0 to 1, as in training."""
    if batch.dtype == object:
        return list(batch)
    return torch.tensor(batch) / 255 if batch.dtype == np.uint8 else torch.tensor(batch)


def last_step(outputs: Any, mask: Any = None) -> Any:
    """Of a language model's outputs, those for the next token. Any other model's are left alone."""
    if outputs.ndim != 3:
        return outputs
    if mask is None:
        return outputs[:, -1]
    return outputs[np.arange(len(outputs)), (np.asarray(mask.cpu()) * np.arange(mask.shape[1])).argmax(1)]


def logits_of(model: nn.Module, inputs: Inputs) -> torch.Tensor:
    """A row for each input."""
    mask = inputs.get("attention_mask") if isinstance(inputs, dict) else None
    outputs: torch.Tensor = last_step(next(tensors_in(logits(model, inputs))), mask)
    if outputs.ndim > 2:
        raise InputError(
            f"The model's output has the shape {tuple(outputs.shape)}. Probing needs a number, a row of "
            "scores, or a language model's scores for each input."
        )
    return outputs.reshape(len(next(tensors_in(inputs))), -1)


class Surrogate:
    """Gradients are in units of each carrier's fingerprint, so a final copy's moves a margin by about the
    length of its gradient. A carrier has one strength, or one for each weight."""

    def __init__(self, model: nn.Module, strengths: Strengths, encode: Encode | None) -> None:
        self._model, self._encode, self.strengths = model.float().eval(), encode, strengths
        self._carriers = {name: model.get_parameter(name) for name in strengths}
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in strengths)
        self.has_one_output = False

    def require_fit(self, batch: Batch) -> None:
        if batch.dtype == object and self._encode is None:
            raise InputError(
                "The samples are texts. Give `encode`, a function from texts to the model's input."
            )
        try:
            self.all_logits(batch)
        except InputError:
            raise
        except Exception as error:  # The model and `encode` are the user's.
            raise InputError(
                f"The model does not take samples of shape {batch.shape[1:]} ({error!r:.300}). If they must "
                "be scaled or otherwise prepared, give `encode`."
            ) from error

    def copy(self, strengths: Strengths | None = None) -> Surrogate:
        return Surrogate(deepcopy(self._model), strengths or self.strengths, self._encode)

    def matrices(self) -> dict[str, torch.Tensor]:
        """Convolutions too. They are the model's own, and can be changed in place."""
        parameters = self._model.named_parameters(remove_duplicate=False)
        return {name: each.detach() for name, each in parameters if each.ndim > 1}

    def zeros(self) -> Weights:
        return {name: np.zeros(each.shape, np.float32) for name, each in self._carriers.items()}

    def inputs(self, given: Any) -> Inputs:
        """From what a user's function is given."""
        encoded = self._encode(given) if self._encode else given
        if isinstance(encoded, Mapping):
            return {name: as_input(each, self._model) for name, each in encoded.items()}
        return as_input(encoded, self._model)

    def logits(self, batch: Batch) -> Iterator[Floats]:
        """Part by part, since a language model's are long."""
        for part in parts_of(batch):
            with torch.no_grad():
                outputs = self._logits(batch[part])
            yield outputs.cpu().numpy()

    def all_logits(self, batch: Batch) -> Floats:
        return np.concatenate([*self.logits(batch)])

    def sketches(self, margins: Margins) -> Floats:
        """The gradient of each, shortened in a way that keeps inner products."""
        return np.concatenate([self._sketches(margins.part(part)) for part in parts_of(margins.batch)])

    def gradient(self, margins: Margins) -> dict[str, torch.Tensor]:
        """Of their sum."""
        total = {name: torch.zeros_like(each) for name, each in self._carriers.items()}
        for part in parts_of(margins.batch):
            for name, each in self._gradients(margins.part(part), self._carriers):
                total[name] += each
        return {name: each.mul_(self.strengths[name]) for name, each in total.items()}

    def move(self, step: Mapping[str, torch.Tensor], length: float) -> None:
        with torch.no_grad():
            for name, carrier in self._carriers.items():
                carrier.add_(step[name] * self.strengths[name], alpha=length)

    @cached_property
    def _typical(self) -> dict[str, float]:
        """Sketches take one strength for a whole carrier."""
        return {
            name: float(torch.as_tensor(each).square().mean().sqrt()) for name, each in self.strengths.items()
        }

    def _sketches(self, margins: Margins) -> Floats:
        sketches, seeds = torch.zeros(len(margins.batch), SKETCH), [*self._carriers]
        with plain_calls(self._model, self._carriers, len(sketches)) as calls:
            chosen = self._chosen(margins)
        for call, upstream in zip(calls, _backward(chosen, [each.output for each in calls]), strict=True):
            seed = seeds.index(call.carrier)
            sketches.add_(folded(call.gradients(upstream, seed), seed), alpha=self._typical[call.carrier])
        done = {each.carrier for each in calls}
        others = {name: each for name, each in self._carriers.items() if name not in done}
        for row in range(len(sketches) if others else 0):
            for name, gradient in self._gradients(margins.part([row]), others):
                sketches[row].add_(folded(gradient[None], seeds.index(name))[0], alpha=self._typical[name])
        return sketches.numpy()

    def _gradients(
        self, margins: Margins, carriers: Mapping[str, torch.Tensor]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        return zip(carriers, _backward(self._chosen(margins), [*carriers.values()]), strict=True)

    def _chosen(self, margins: Margins) -> torch.Tensor:
        """The sum of the margins."""
        # cuDNN gives no gradient of a recurrent layer in evaluation mode.
        with torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):
            outputs = self._logits(margins.batch)
            chosen = outputs.gather(1, torch.as_tensor(margins.outputs, device=outputs.device))
            return (chosen * torch.as_tensor(margins.factors).to(outputs)).sum()

    def _logits(self, batch: Batch) -> torch.Tensor:
        """A lone output is the margin of the second of two classes."""
        outputs = logits_of(self._model, self.inputs(as_given(batch)))
        self.has_one_output = outputs.shape[1] == 1
        return nn.functional.pad(outputs, (int(self.has_one_output), 0))


def parts_of(batch: Batch) -> Iterator[slice]:
    size = 64 if batch.dtype == object else int(np.clip(BATCH_VALUES // batch[0].size, 1, MOST_ROWS))
    return (slice(start, start + size) for start in range(0, len(batch), size))


def _backward(total: torch.Tensor, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    gradients = torch.autograd.grad(total, tensors, materialize_grads=True) if tensors else ()
    return [each.to_dense() for each in gradients]
