"""Differential privacy under encryption, with Opacus: python private.py

Encryption hides updates from the server. DP-SGD also limits what the model tells other members of one
sample. Needs `pip install opacus`.
"""

import torch
from opacus import PrivacyEngine
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedcip

EPSILON, DELTA = 8, 1e-4
SETTINGS = {"clients": 3, "rounds": 10, "epochs": 1, "learning_rate": 0.2}


def build():
    return nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 10))


def loaders(client):
    x, y = (torch.tensor(each[client.index :: client.count]) for each in load_digits(return_X_y=True))
    x = x.float() / 8 - 0.6
    return DataLoader(TensorDataset(x[100:], y[100:]), 100), DataLoader(TensorDataset(x[:100], y[:100]), 100)


def train(model, loader, optimizer, device, context):
    """The noise is set so that all the run's epochs together spend the budget."""
    private, optimizer, loader = PrivacyEngine().make_private_with_epsilon(
        module=model,
        optimizer=optimizer,
        data_loader=loader,
        target_epsilon=EPSILON,
        target_delta=DELTA,
        epochs=context.rounds * context.settings.epochs,
        max_grad_norm=1.0,
    )
    try:
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(private(x.to(device)), y.to(device)).backward()
            optimizer.step()
    finally:
        private.to_standard_module()


if __name__ == "__main__":
    run = fedcip.simulate("runs/private", model=build, loaders=loaders, train=train, **SETTINGS)
    print(fedcip.trace(run.final_copy("client-01"), federation=run).summary)
