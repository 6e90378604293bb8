"""Your model, your loaders and your training loop, under encryption: python own_model.py"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedcip


def build():
    return nn.Sequential(nn.Linear(64, 256), nn.LayerNorm(256), nn.GELU(), nn.Linear(256, 10))


def loaders(client):
    x, y = (torch.tensor(each[client.index :: client.count]) for each in load_digits(return_X_y=True))
    train, test = TensorDataset(x[60:].float() / 16, y[60:]), TensorDataset(x[:60].float() / 16, y[:60])
    return DataLoader(train, batch_size=16, shuffle=True), DataLoader(test, batch_size=60)


def train(model, loader, optimizer, device):
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x.to(device)), y.to(device), label_smoothing=0.1).backward()
        optimizer.step()


if __name__ == "__main__":
    run = fedcip.simulate("runs/own-model", model=build, loaders=loaders, train=train, clients=6, rounds=6)
    print(fedcip.trace(run.final_copy("client-03"), federation=run).summary)
