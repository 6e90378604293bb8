"""A user's functions and strategies. They run in the test's process, so a test can script them."""

import torch
from torch import nn

import fedcip

seen = []
script = {}
"""By round, the metrics that `scripted` returns. None is the final copy."""


def epoch(model, loader, optimizer, device):
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()


def watching(model, loader, optimizer, device, context):
    unchanged = all(each.equal(model.state_dict()[name]) for name, each in context.received.items())
    seen.append((context, optimizer.param_groups[0]["lr"], unchanged))
    epoch(model, loader, optimizer, device)
    return {"loss": torch.tensor(2.5), "steps": len(loader), "secret": 7}


def ruinous(model, loader, optimizer, device, context):
    """The member does not train from the round that the strategy names, in which it wrecks the model."""
    if context.round < context.config["ruin"]:
        epoch(model, loader, optimizer, device)
    elif context.round == context.config["ruin"]:
        nn.init.normal_(model[3].weight, std=3)


def scripted(model, loader, device, context):
    result = script.get(context.round, script.get("else"))
    return result(context.client) if callable(result) else result


def five_to_test(client):
    return (torch.utils.data.DataLoader([(torch.rand(64), 1)] * 5, 5),) * 2


def own_sgd(parameters):
    return torch.optim.SGD(parameters, 0.1)


def idle(model, loader, optimizer, device):
    return model


class Custom(fedcip.EncryptedFedAvg):
    def sample_members(self, cycle, eligible, count):
        return eligible[cycle : cycle + script.get("cohort", count)]

    def configure_train(self, server_round, arrays, config, grid):
        config["temperature"] = script.get("temperature", 1 / server_round)
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_metric(self, name, reports):
        return len(reports)

    def on_metrics(self, metrics):
        script.setdefault("rounds", []).append(metrics.round)
