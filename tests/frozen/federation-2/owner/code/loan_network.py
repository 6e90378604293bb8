from torch import nn


def build():
    """Its second matrix fills one narrow block, and shares another with the wide tensors."""
    return nn.Sequential(nn.Linear(7, 312), nn.ReLU(), nn.Linear(312, 312), nn.ReLU(), nn.Linear(312, 2))
