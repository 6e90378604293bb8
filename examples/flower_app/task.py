"""A task in the shape of Flower's PyTorch quickstart. It knows nothing of FedCIP."""

from functools import cache

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import FashionMNIST

MOST_IMAGES = 20_000


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(
            *(
                nn.Conv2d(1, 6, 5),
                nn.MaxPool2d(2),
                nn.ReLU(),
                nn.Conv2d(6, 16, 5),
                nn.MaxPool2d(2),
                nn.ReLU(),
            ),
            *(nn.Flatten(), nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
        )


@cache
def _partitions(num_partitions, root):
    """Each class is dealt out unevenly, by a Dirichlet draw."""
    data, rng = FashionMNIST(root, download=True), np.random.default_rng(0)
    x, y = data.data[:MOST_IMAGES, None] / 127.5 - 1, data.targets[:MOST_IMAGES]
    chances = rng.dirichlet([0.5] * num_partitions, 10)
    owners = torch.tensor([rng.choice(num_partitions, p=chances[label]) for label in y])
    return [TensorDataset(x[owners == each], y[owners == each]) for each in range(num_partitions)]


def load_data(partition_id, num_partitions, root):
    own = _partitions(num_partitions, root)[partition_id]
    test, train = TensorDataset(*own[: len(own) // 5]), TensorDataset(*own[len(own) // 5 :])
    return DataLoader(train, batch_size=32, shuffle=True), DataLoader(test, batch_size=256)


def train(net, trainloader, epochs, lr, device, mu):
    received, total = [each.detach().clone() for each in net.to(device).train().parameters()], 0.0
    optimizer = torch.optim.SGD(net.parameters(), lr, momentum=0.9)
    for _ in range(epochs):
        for images, labels in trainloader:
            loss = nn.functional.cross_entropy(net(images.to(device)), labels.to(device))
            drift = sum(
                (now - before).square().sum() for now, before in zip(net.parameters(), received, strict=True)
            )
            optimizer.zero_grad()
            (loss + mu / 2 * drift).backward()
            optimizer.step()
            total += loss.item()
    return total / (epochs * len(trainloader))


@torch.no_grad()
def test(net, testloader, device):
    """The loss and the accuracy."""
    logits = torch.cat([net.to(device).eval()(images.to(device)).cpu() for images, _ in testloader])
    labels = torch.cat([labels for _, labels in testloader])
    return nn.functional.cross_entropy(logits, labels).item(), (
        logits.argmax(1) == labels
    ).float().mean().item()
