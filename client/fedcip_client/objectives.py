"""The loss and the metrics of the built-in loops: a model's own loss, classes, one logit, or numbers."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from fedcip_client.data.batches import Data, Loaded, split
from fedcip_client.hooks import Context, takes
from fedcip_common.errors import InputError


class Pass(NamedTuple):
    """Of one batch through the model."""

    outputs: torch.Tensor | None
    labels: torch.Tensor
    loss: torch.Tensor


class Objective:
    def __init__(self, model: nn.Module, context: Context, class_weights: torch.Tensor | None = None) -> None:
        self._model, self._weights = model, class_weights
        self._is_regression = context.objective == "regression"
        self.unit = context.target_scale**2
        """Takes a loss back to the labels' own units."""
        self._takes_labels = class_weights is None and takes(model.forward, "labels")

    def forward(self, batch: Any) -> Pass:
        """A model that takes `labels` is given those of a dict, and its own loss counts."""
        inputs, labels = split(batch, self._model)
        given = {"labels": labels} if self._takes_labels and isinstance(batch, Mapping) else {}
        result = self._model(**inputs, **given) if isinstance(inputs, dict) else self._model(inputs, **given)
        loss, outputs = _parts(result)
        if loss is None or self._weights is not None:
            if outputs is None:
                raise InputError(
                    f"task.model returned a {type(result).__name__} with no `logits` and no `loss`."
                )
            loss = self._loss(outputs, labels)
        return Pass(outputs, labels, loss)

    def metrics(self, batches: Iterable[Any]) -> dict[str, float]:
        losses, sizes, rights, scores, truths = [], [], [], [], []
        for outputs, labels, loss in map(self.forward, batches):
            losses.append(loss.double() * len(labels))
            sizes.append(len(labels))
            if outputs is None:
                continue
            if self._is_regression:
                scores.append(outputs.reshape(-1).double() - labels.reshape(-1))
            elif _is_one_logit(outputs, labels) or (outputs.shape[1:] == (2,) and labels.ndim == 1):
                scores.append(
                    outputs.reshape(-1) if _is_one_logit(outputs, labels) else outputs.float().diff()[:, 0]
                )
                truths.append(labels.reshape(-1) == 1)
                rights.append((scores[-1] > 0) == truths[-1])
            elif outputs.shape[:1] + outputs.shape[2:] == labels.shape:
                rights.append((outputs.argmax(1) == labels).reshape(-1))
        figures = {"loss": self.unit * float(torch.stack(losses).sum()) / sum(sizes)}
        if rights:
            figures["accuracy"] = float(torch.cat(rights).double().mean())
        if truths:
            figures["auc"] = _auc(torch.cat(scores).float(), torch.cat(truths))
        elif scores:
            figures["rmse"] = float((self.unit * torch.cat(scores).square().mean()).sqrt())
        return figures

    def _loss(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        if self._is_regression:
            if outputs.numel() != labels.numel():
                raise InputError(
                    f"task.model gives {outputs[0].numel()} numbers a sample, for {labels[0].numel()}."
                )
            return functional.mse_loss(outputs.float(), labels.float().view_as(outputs))
        if not _is_one_logit(outputs, labels):
            return functional.cross_entropy(outputs.float(), labels, self._weights)
        truth = labels.reshape(-1).float()
        if ((truth < 0) | (truth > 1)).any():
            raise InputError(
                "task.model has one output, for labels other than 0 and 1. Give it an output for each class, "
                'or set task.objective = "regression".'
            )
        weights = None if self._weights is None else self._weights[truth.round().long()]
        return functional.binary_cross_entropy_with_logits(outputs.reshape(-1).float(), truth, weights)


def class_weights(model: nn.Module, data: Data, context: Context) -> torch.Tensor | None:
    """`balanced` goes by this member's own samples."""
    if not (setting := context.settings.class_weights):
        return None
    if not context.labels:
        raise InputError("training.class-weights needs the classes' names. Give task.labels.")
    if isinstance(setting, dict):
        if unknown := sorted(setting.keys() - set(context.labels)):
            raise InputError(
                f"training.class-weights: {unknown[0]!r} is not among {', '.join(context.labels)}."
            )
        weights = torch.tensor([float(setting.get(label, 1)) for label in context.labels])
    else:
        parts = (
            [split(batch, model)[1] for batch in data.loader]
            if isinstance(data, Loaded)
            else [torch.tensor(data.y)]
        )
        labels = torch.cat([each.reshape(-1) for each in parts]).long()
        counts = labels[labels >= 0].bincount(minlength=len(context.labels))
        weights = counts.sum() / counts.count_nonzero() / counts.clamp(min=1)
    return weights.to(next(model.parameters()).device)


def _parts(result: Any) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """The model's own loss, and its outputs."""
    match result:
        case torch.Tensor(ndim=0):
            return result, None
        case torch.Tensor():
            return None, result
        case Mapping():
            return result.get("loss"), result.get("logits")
        case (torch.Tensor(ndim=0) as loss, torch.Tensor() as outputs, *_):
            return loss, outputs
    return getattr(result, "loss", None), getattr(result, "logits", None)


def _is_one_logit(outputs: torch.Tensor, labels: torch.Tensor) -> bool:
    return outputs.numel() == labels.numel() == len(labels)


def _auc(scores: torch.Tensor, is_positive: torch.Tensor) -> float:
    """NaN unless there are samples of both classes."""
    negatives, positives = scores[~is_positive].sort().values, scores[is_positive]
    below = torch.searchsorted(negatives, positives) + torch.searchsorted(negatives, positives, right=True)
    return float(below.double().mean() / (2 * len(negatives)))
