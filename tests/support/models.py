"""Models for tests, named in settings as `tests.support.models:NAME`. All take digits."""

import os

import safetensors.torch
import torch
from torch import nn

from fedcip_client.models import mlp

TINY = {"model": "tests.support.models:one_block"}


def one_block():
    """It fits in one ciphertext, and can just afford marks."""
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 320), nn.ReLU(), nn.Linear(320, 10))


def tiny():
    """That of the frozen samples."""
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 10))


class Indiscreet(nn.Sequential):
    """In training, it fails with its weights in the error's text, while `failing` is set."""

    failing = False

    def forward(self, x):
        if self.training and Indiscreet.failing:
            raise ValueError(f"bad weights: {self[1].weight.flatten()[:64].tolist()}")
        return super().forward(x)


def indiscreet():
    return Indiscreet(*tiny())


def partly_frozen():
    """With a frozen layer, a tied pair, an integer buffer and a scalar."""
    shared = nn.Linear(64, 64)
    model = nn.Sequential(
        nn.Flatten(), nn.Linear(64, 64), nn.BatchNorm1d(64), shared, nn.ReLU(), shared, nn.Linear(64, 10)
    )
    model[1].requires_grad_(False)
    model.register_buffer("version", torch.tensor([3, 1, 4]))
    model.register_buffer("temperature", torch.tensor(1.5))
    return model


def as_flat(weights, device="cpu"):
    return {name: torch.as_tensor(values, device=device).flatten() for name, values in weights.items()}


def loaded():
    """The built-in MLP, with the weights in the file that FIRST_MODEL names."""
    model = mlp((1, 8, 8), 10)
    model.load_state_dict(safetensors.torch.load_file(os.environ["FIRST_MODEL"]))
    return model


def frozen_mlp():
    model = mlp((1, 8, 8), 10)
    model[1].requires_grad_(False)
    return model


def saved(path, model):
    safetensors.torch.save_model(model, path)
    return path


def pretrained():
    """Public weights, of which a federation changes little."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return mlp((1, 8, 8), 10)


def logistic():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))


def loaded_logistic():
    model = logistic()
    model.load_state_dict(safetensors.torch.load_file(os.environ["FIRST_MODEL"]))
    return model


def five_weights():
    return nn.Sequential(nn.Flatten(), nn.AdaptiveAvgPool1d(5), nn.Linear(5, 10))


class WithAuxiliaryHead(nn.Module):
    """As in GoogLeNet, its largest layer serves training alone."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(64, 400), nn.ReLU())
        self.auxiliary = nn.Sequential(nn.Linear(400, 200), nn.ReLU(), nn.Linear(200, 10))
        self.head = nn.Linear(400, 10)

    def forward(self, x):
        features = self.body(x)
        return self.head(features) + (self.auxiliary(features) if self.training else 0)
