"""Local training and evaluation of a classifier."""

import numpy as np
import torch
from torch import nn

from fedcip_client.data import Array, Samples
from fedcip_common.config import Training
from fedcip_common.layout import Integers

EVALUATION_BATCH = 256


def as_input(x: Array | torch.Tensor, model: nn.Module) -> torch.Tensor:
    """A batch on the model's device and in its precision."""
    like = next(model.parameters())
    batch = torch.as_tensor(x).to(like.device)
    if batch.dtype == torch.uint8:
        return batch.to(like.dtype).div_(255)
    return batch.to(like.dtype) if batch.is_floating_point() else batch


def train(model: nn.Module, samples: Samples, settings: Training, rng: np.random.Generator) -> None:
    """Train in place, with a fresh optimiser."""
    torch.manual_seed(int(rng.integers(2**32)))
    optimizer = make_optimizer(model, settings)
    x, y = torch.as_tensor(samples.x), torch.as_tensor(samples.y)
    # Batches of nearly equal size: BatchNorm cannot train on a last batch of one.
    batches = -(-len(samples) // settings.batch_size)
    model.train()
    for _ in range(settings.epochs):
        for indices in torch.as_tensor(rng.permutation(len(samples))).tensor_split(batches):
            outputs = model(as_input(x.index_select(0, indices), model))
            loss = nn.functional.cross_entropy(outputs, y[indices].to(outputs.device))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()


def make_optimizer(model: nn.Module, settings: Training) -> torch.optim.Optimizer:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    rate, decay = settings.learning_rate, settings.weight_decay
    if settings.optimizer == "adam":
        return torch.optim.Adam(parameters, rate, weight_decay=decay, fused=True)
    return torch.optim.SGD(parameters, rate, settings.momentum, weight_decay=decay, fused=True)


@torch.no_grad()
def predict(model: nn.Module, x: Array) -> Integers:
    model.eval()
    batches = torch.as_tensor(x).split(EVALUATION_BATCH)
    return torch.cat([model(as_input(batch, model)).argmax(1) for batch in batches]).cpu().numpy()


def accuracy(model: nn.Module, samples: Samples) -> float | None:
    """None if there are no samples."""
    return float((predict(model, samples.x) == samples.y).mean()) if len(samples) else None
