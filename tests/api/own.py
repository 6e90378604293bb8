"""A user's module."""

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.utils.data import DataLoader, StackDataset, TensorDataset

X, Y = map(torch.tensor, load_digits(return_X_y=True))
X = X.float() / 16
calls = []


def plain(classes=10):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, classes))


def in_bfloat16():
    return plain().bfloat16()


def for_a_table(classes):
    return nn.Sequential(nn.Linear(3, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, classes))


class Assorted(nn.Module):
    """Takes each pixel as a token."""

    def __init__(self):
        super().__init__()
        self.embedding, self.norms = nn.Embedding(17, 4), nn.Sequential(nn.GroupNorm(4, 64), nn.LayerNorm(4))
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(256, 96), nn.ReLU(), nn.Linear(96, 10))
        self.register_buffer("frequencies", torch.tensor([1e-9, 1e-4, 0.3, 1]))
        self.register_buffer("mask", torch.tensor([0.0] * 9 + [-torch.inf]))
        self.register_buffer("seen", torch.tensor(0.0))

    def forward(self, tokens, weights):
        self.seen += self.training
        return self.layers(self.norms(self.embedding(tokens)) * weights[..., None] + self.frequencies)


class Lora(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.base = nn.Linear(inputs, outputs).requires_grad_(False)
        self.a, self.b = nn.Linear(inputs, 8, bias=False), nn.Linear(8, outputs, bias=False)
        nn.init.zeros_(self.b.weight)

    def forward(self, x):
        return self.base(x) + 2 * self.b(self.a(x))


def with_lora():
    return nn.Sequential(
        nn.Flatten(), Lora(64, 256), nn.ReLU(), Lora(256, 256), nn.ReLU(), nn.Linear(256, 10)
    )


def broken():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 4), nn.Linear(4, 10))
    with torch.no_grad():
        model[1].weight[0, 0], model[2].bias[0] = 1e9, torch.nan
    return model


def fragile():
    """A trained classifier whose two layers nearly cancel, so that any change to the first ruins it."""
    fitted = LogisticRegression(max_iter=300).fit(X, Y)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64, bias=False), nn.Linear(64, 10))
    mixing = np.ones((64, 64)) + 0.1 * np.eye(64)
    weights = {
        "1.weight": mixing,
        "2.weight": fitted.coef_ @ np.linalg.inv(mixing),
        "2.bias": fitted.intercept_,
    }
    model.load_state_dict({name: torch.tensor(values) for name, values in weights.items()})
    return model


def loaders(client):
    mine = slice(client.index, None, client.count)
    return DataLoader(TensorDataset(X[mine], Y[mine]), 16, shuffle=True), DataLoader(
        TensorDataset(X[:99], Y[:99]), 50
    )


def dict_loaders(client):
    mine = slice(client.index, None, client.count)
    return DataLoader(StackDataset(tokens=(X[mine] * 16).long(), weights=X[mine], labels=Y[mine]), 16), None


def unlabelled(client):
    return DataLoader(X[client.index :: client.count], 16), DataLoader(X[:50], 50)


def autoencoder():
    return plain(64)


def reconstruct(model, loader, optimizer, device):
    calls.append(type(optimizer))
    for x in loader:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x.to(device)), x.to(device)).backward()
        optimizer.step()


def closeness(model, loader, device):
    x = next(iter(loader)).to(device)
    return ((model(x) - x).abs() < 0.2).float().mean()


def adamw(parameters):
    return torch.optim.AdamW(parameters, 0.003)


def loss_and_accuracy(model, loader, device):
    return 0.3, 0.9
