from functools import cache

import pytest
import torch

from fedcip_client.models import build_model
from harness.suspects import Leak, digits, small_resnet, train


@pytest.fixture(scope="session")
def leak_of():
    @cache
    def trained(name):
        torch.manual_seed(0)
        # At 8 x 8, pruning would leave the dense layer of cnn-bn a dozen weights to know a channel by.
        side = 16 if name == "cnn-bn" else 8
        model = small_resnet() if name == "resnet" else build_model(name, (1, side, side), 10)
        data = digits(side)
        return Leak.of(train(model, data, steps=300 if name == "mlp" else 50), data, marks=640)

    return trained


@pytest.fixture(scope="session")
def leak(leak_of):
    return leak_of("mlp")
