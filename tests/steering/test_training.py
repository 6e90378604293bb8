"""What a round's settings do at a member, and what a strategy may do at the server."""

import copy
from math import cos, pi

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord
from sklearn.metrics import roc_auc_score
from torch import nn

import fedcip
from fedcip.testing import LocalGrid, run
from fedcip_client import training
from fedcip_client.data.datasets import Samples
from fedcip_client.hooks import Context, Hooks
from fedcip_common.config.steering import Training
from fedcip_server.messaging import Polling
from fedcip_tracer.evidence import open_evidence
from harness.federations import history
from tests.steering import own


def rows(positives=0.5, count=400):
    rng = np.random.default_rng(0)
    y = (rng.random(count) < positives).astype(np.int64)
    return Samples((rng.normal(size=(count, 4)) + y[:, None] / 2).astype(np.float32), y)


def trained(model, data, hooks=training.BUILT_IN, **settings):
    model, context = copy.deepcopy(model), Context("", Training(**settings), labels=("no", "yes"))
    training.train(model, data, context, np.random.default_rng(0), hooks)
    return model


@pytest.mark.parametrize(("optimizer", "rate"), [("sgd", 0.05), (own.own_sgd, 0.1)])
def test_a_function_can_ask_for_the_round_and_follows_the_schedule(make, optimizer, rate):
    folder = make(
        train=own.watching, optimizer=optimizer, rounds=4, epochs=2, lr_schedule="cosine", warmup_rounds=1
    )
    own.seen.clear()
    run(folder)
    factors = [0.5, *((1 + cos(pi * each / 3)) / 2 for each in range(3))]
    assert [
        (each.round, each.epoch, used, unchanged)
        for each, used, unchanged in own.seen
        if each.client == "client-01"
    ] == [
        (number, epoch, pytest.approx(rate * factor), epoch == 1)
        for number, factor in enumerate(factors, 1)
        for epoch in (1, 2)
    ]


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_fedprox_is_the_gradient_of_its_term_in_any_loop(optimizer):
    model, data = nn.Linear(4, 2), rows()

    def by_hand(net, loader, steps, device):
        for x, y in loader:
            drift = sum(
                (a - b.detach()).square().sum()
                for a, b in zip(net.parameters(), model.parameters(), strict=True)
            )
            steps.zero_grad()
            (nn.functional.cross_entropy(net(x), y) + 3 / 2 * drift).backward()
            steps.step()

    def scaled(net, loader, steps, device):
        scaler = torch.amp.GradScaler("cpu")
        for x, y in loader:
            steps.zero_grad()
            scaler.scale(nn.functional.cross_entropy(net(x), y)).backward()
            scaler.step(steps)
            scaler.update()

    expected = trained(model, data, Hooks(by_hand), optimizer=optimizer).weight
    assert not torch.allclose(trained(model, data, optimizer=optimizer).weight, expected, atol=1e-3)
    for loop in (None, own.epoch, scaled):
        found = trained(model, data, Hooks(loop), optimizer=optimizer, proximal_mu=3).weight
        assert torch.allclose(found, expected, atol=1e-5)
    with pytest.raises(fedcip.InputError, match="never used"):
        trained(model, data, Hooks(own.idle), proximal_mu=3)


@pytest.mark.parametrize("outputs", [1, 2])
def test_class_weights_find_rare_positives_and_the_auc_is_scikit_learns(outputs):
    data, model = rows(0.05, 2000), nn.Linear(4, outputs)

    def scores(model):
        logits = model(torch.tensor(data.x)).detach()
        return (logits if outputs == 1 else logits.diff())[:, 0].numpy()

    recalls = [
        (scores(trained(model, data, epochs=5, class_weights=each))[data.y == 1] > 0).mean()
        for each in (None, "balanced", {"yes": 19})
    ]
    assert recalls[0] < 0.1 and min(recalls[1:]) > 0.55
    found = training.evaluate(model, data, Context("", Training()))
    assert found["auc"] == pytest.approx(roc_auc_score(data.y, scores(model)))
    assert found["accuracy"] == ((scores(model) > 0) == data.y).mean()


def test_the_server_learning_rate_scales_the_sum(make):
    changes = []
    for rate in (1.0, 2.0):
        with fedcip.testing.seeded(0):
            run(folder := make(str(rate), rounds=1, server_learning_rate=rate))
        evidence = open_evidence(folder)
        changes.append(evidence.owners_copy["3.weight"] - evidence.initial["3.weight"])
    assert np.allclose(changes[1], 2 * changes[0], atol=1e-5) and np.abs(changes[0]).max() > 0.01


def test_a_capped_share_is_reported(make):
    run(folder := make(loaders="tests.steering.test_training:uneven", rounds=1))
    assert "client-00 has 80% of the cohort's samples" in fedcip.Run(folder).metrics[0].describe(1)


def uneven(client):
    size = 20 if client.index else 160
    return torch.utils.data.DataLoader([(torch.rand(64), 1)] * size, 32), None


@pytest.mark.parametrize("clients", [3, 4, 10])
def test_the_defaults_pass_90_percent_on_the_digits(tmp_path, clients):
    run(federation := fedcip.init(tmp_path, **({} if clients == 10 else {"clients": clients, "rounds": 4})))
    assert federation.metrics[-1].accuracy > 0.9


def test_a_subclass_that_the_kit_names_draws_configures_and_aggregates(make):
    folder = make(clients=6, strategy=own.Custom, train=own.watching, train_config={"mode": "warm"})
    own.seen.clear()
    run(folder)
    assert [min(each.uploads) for each in history(folder).rounds] == ["client-01", "client-01", "client-02"]
    assert own.seen[-1][0].config == {"mode": "warm", "temperature": 1 / 3}
    assert fedcip.Run(folder).metrics[0].accuracy == 3 and own.script["rounds"] == [1, 2, 3, None]


@pytest.mark.parametrize(
    ("script", "cause"), [({"cohort": 2}, "would not hide them"), ({"temperature": b"x"}, "temperature")]
)
def test_a_subclass_cannot_lower_the_floor_or_send_bytes(make, script, cause):
    folder = make(clients=6, strategy=own.Custom)
    own.script |= script
    with pytest.raises(fedcip.InputError, match=cause):
        run(folder)
    assert not history(folder).deliveries


def test_the_strategy_refuses_what_it_cannot_honour_and_honours_the_rest(make):
    folder = make(train=own.watching)
    with pytest.raises(fedcip.InputError, match=r"federation\.fraction"):
        fedcip.EncryptedFedAvg(folder / "server", fraction_train=0.1)
    with pytest.raises(fedcip.InputError, match="no subclass"):
        fedcip.check(strategy="flwr.serverapp.strategy:FedMedian")
    strategy = fedcip.EncryptedFedAvg(folder / "server", Polling(0.001))
    for option, cause in (
        ({"num_rounds": 9}, "fedcip amend"),
        ({"timeout": 1}, "fedcip amend"),
        ({"evaluate_fn": print}, "never has"),
        ({"initial_arrays": ArrayRecord([np.ones(3)])}, "no weights in plaintext"),
    ):
        with pytest.raises(fedcip.InputError, match=cause):
            strategy.start(LocalGrid(folder), **option)
    result = strategy.start(LocalGrid(folder), num_rounds=3, train_config=ConfigRecord({"lr": 0.5}))
    assert own.seen[-1][0].config == {"lr": 0.5} and result.train_metrics_clientapp[3]["train-loss"] == 2.5
