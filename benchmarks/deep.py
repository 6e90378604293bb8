"""`benchmarks.deep:m10` is a model of about ten million parameters, for the digits. Any number will do."""

from torch import nn


def __getattr__(name):
    if not (name.startswith("m") and name[1:].isdigit()):
        raise AttributeError(name)

    def build():
        hidden = [nn.Linear(1000, 1000) for _ in range(int(name[1:]))]
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 1000), *hidden, nn.Linear(1000, 10))

    return build
