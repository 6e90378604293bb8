"""Models and loaders that a user may well have. All take digits."""

import copy

import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, SubsetRandomSampler, TensorDataset

from tests.api.own import X, Y, plain


class Teacher(nn.Module):
    """A frozen moving average of the trained network gives the answers."""

    def __init__(self):
        super().__init__()
        self.student = plain()
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def forward(self, x):
        if not self.training:
            return self.teacher(x)
        for slow, fast in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.5)
        return self.student(x)


class Net(nn.Module):
    def __init__(self, first=None, **buffers):
        super().__init__()
        self.first, self.net = first or nn.Identity(), plain()
        for name, value in buffers.items():
            self.register_buffer(name, value)

    def forward(self, x):
        return self.net(self.first(x.flatten(1)))


def counting():
    return Net(epochs=torch.tensor(0), is_warm=torch.tensor(False), centre=torch.zeros(64))


def count_at_the_end(model, loader, optimizer, device, context):
    assert loader.batch_size == 32
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    model.epochs += 1
    model.is_warm.fill_(True)
    model.centre += context.round > 1


class Money(Net):
    def __init__(self, scale=5000):
        super().__init__(nn.BatchNorm1d(64))
        self.scale = scale

    def forward(self, x):
        return super().forward(self.scale * x.flatten(1) + self.scale / 10 * torch.randn(len(x), 64))


def lopsided():
    return Money(torch.tensor([1e7, 1e-2] * 32))


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag, self.out = nn.EmbeddingBag(64 * 17, 32, sparse=True, mode="sum"), nn.Linear(32, 10)

    def forward(self, x):
        return self.out(self.bag((x.flatten(1) * 16).long() + 17 * torch.arange(64)) / 8)


class Cached(Net):
    def __init__(self):
        super().__init__(offset=torch.zeros(10))

    def forward(self, x):
        if not self.training:
            self.offset = torch.zeros(10)
        return super().forward(x) + self.offset


@torch.inference_mode()
def in_inference_mode(model, loader, device):
    return torch.cat([model(x).argmax(1) == y for x, y in loader]).float().mean().item()


class ExtraState(Net):
    def get_extra_state(self):
        return {"version": 2}

    def set_extra_state(self, state):
        pass


def observed(calibrated=False):
    observer = torch.ao.quantization.MovingAverageMinMaxObserver()
    if calibrated:
        observer(torch.tensor([0, 0.1]))
    return Net(observer)


def calibrated():
    return observed(True)


def lazy():
    return Net(nn.LazyLinear(64))


def sparse():
    return Net(adjacency=torch.eye(8).to_sparse())


def fourier():
    model = Net()
    model.mix = nn.Parameter(torch.ones(4, dtype=torch.cfloat))
    return model


def normed():
    return Net(nn.BatchNorm1d(64))


def one_logit():
    return plain(1)


def failing():
    return {}["weights"]


def loader(count, **options):
    return DataLoader(TensorDataset(X[:count], Y[:count]), **{"batch_size": 32} | options)


def long(client):
    return loader(640), loader(64)


def odd_and_even(client):
    return (DataLoader(TensorDataset(X[:600], Y[:600] % 2), 16),) * 2


def last_batch_of_one(client):
    return loader(640 + (client.index == 2)), None


def no_whole_batch(client):
    return loader(20, drop_last=True), None


def uneven(client):
    sampler = BatchSampler(SubsetRandomSampler(range(40 * 2**client.index)), 32, False)
    return loader(1000, batch_size=1, batch_sampler=sampler), loader(
        20 if client.index else 64, drop_last=True
    )


def language_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(
        GPT2Config(
            vocab_size=17, n_positions=16, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
        )
    )


def sequences(client):
    tokens = (torch.arange(64)[:, None] + torch.arange(16)) % 17
    return (DataLoader([{"input_ids": each, "labels": each} for each in tokens], 8),) * 2
