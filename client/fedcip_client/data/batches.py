"""Batches, from arrays or from a user's loader, and how a model is called on one."""

from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler

from fedcip_client.data.datasets import Array, Samples
from fedcip_client.hooks import Loader
from fedcip_common.errors import InputError

Inputs = torch.Tensor | dict[str, torch.Tensor]
DEVICE_SHARE = 0.25
"""Samples stay on a GPU if they take less than this share of its free memory."""


@dataclass(frozen=True)
class Loaded:
    """A user's loader."""

    loader: Loader

    def __len__(self) -> int:
        """The number of samples, or none if they make no whole batch."""
        loader, samples = self.loader, getattr(self.loader, "dataset", None)
        if isinstance(loader, DataLoader) and not isinstance(samples, IterableDataset):
            batches = loader.batch_sampler
            if isinstance(batches, Sized) and not len(batches):
                return 0
            if batches is None or isinstance(batches, BatchSampler):
                samples = (loader if batches is None else batches).sampler
            else:  # Opacus draws each batch anew, and says from how many.
                return getattr(batches, "num_samples", None) or sum(map(len, batches))
        if not isinstance(samples, Sized):
            raise InputError(
                "task.loaders: each loader needs a `dataset` with a length, as a DataLoader has."
            )
        return len(samples)


Data = Samples | Loaded


class _Batches:
    """Of nearly equal size, since BatchNorm cannot train on a last batch of one."""

    def __init__(
        self, samples: Samples, size: int, rng: np.random.Generator | None, model: nn.Module
    ) -> None:
        self.dataset, self._size, self._rng, self._model = samples, size, rng, model
        device = device_of(model)
        fits = device.type == "cuda" and samples.x.nbytes < DEVICE_SHARE * torch.cuda.mem_get_info(device)[0]
        self._x = torch.as_tensor(samples.x, device=device if fits else "cpu")
        self._y = torch.as_tensor(samples.y, device=self._x.device)

    def __len__(self) -> int:
        return -(-len(self.dataset) // self._size)

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        order = self._rng.permutation(len(self.dataset)) if self._rng else np.arange(len(self.dataset))
        for indices in torch.as_tensor(order, device=self._x.device).tensor_split(len(self)):
            x = as_input(self._x.index_select(0, indices), self._model)
            yield x, self._y.index_select(0, indices).to(x.device)


def loader_of(data: Data, size: int, model: nn.Module, rng: np.random.Generator | None = None) -> Loader:
    """Arrays are shuffled if there is an `rng`. So is a user's loader, if it shuffles at all."""
    if not isinstance(data, Loaded):
        return _Batches(data, size, rng, model)
    sampler = getattr(data.loader, "sampler", None)
    if rng and type(sampler) is RandomSampler and not sampler.replacement and sampler.generator is None:
        sampler.generator = torch.Generator().manual_seed(int(rng.integers(2**32)))
    return data.loader


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def as_input(x: Array | torch.Tensor, model: nn.Module) -> torch.Tensor:
    """On the model's device and in its precision. Bytes are pixels."""
    batch = torch.as_tensor(x)
    return _moved(batch, model) if batch.dtype != torch.uint8 else _moved(batch, model, cast=True).div_(255)


def _moved(x: torch.Tensor, model: nn.Module, cast: bool = False) -> torch.Tensor:
    like = next((each for each in model.parameters() if each.is_floating_point()), torch.empty(0))
    x = x.to(like.device)
    return x.to(like.dtype) if cast or x.is_floating_point() else x


def split(batch: Any, model: nn.Module) -> tuple[Inputs, torch.Tensor]:
    """The inputs and the labels, ready for the model."""
    match batch:
        case (torch.Tensor() as x, torch.Tensor() as y):
            return _moved(x, model), y.to(device_of(model))
        case Mapping() if labels := [key for key in ("labels", "label") if key in batch]:
            inputs = {
                key: _moved(value, model)
                for key, value in batch.items()
                if key not in labels and isinstance(value, torch.Tensor)
            }
            return (*inputs.values(),)[0] if len(inputs) == 1 else inputs, batch[labels[0]].to(
                device_of(model)
            )
    raise InputError(
        "task.loaders: a batch must be (inputs, labels), or a dict with `labels`. For any other kind, give "
        "your own task.train and task.evaluate."
    )


def logits(model: nn.Module, inputs: Inputs) -> torch.Tensor:
    outputs = model(**inputs) if isinstance(inputs, dict) else model(inputs)
    result: torch.Tensor = getattr(outputs, "logits", outputs)
    return result


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
