"""Tables, regression and a language model, each as a user would have it."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_breast_cancer, load_diabetes
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedcip
from harness.federations import trained
from harness.leaks import served
from tests.support.servers import serving
from tests.text.corpus import corpus

SMALL = {
    "federation": {"clients": 4, "fraction": 1},
    "training": {"optimizer": "adam", "learning-rate": 0.003, "epochs": 3},
}
TEXTS = corpus({"bad": 150, "good": 150}, length=24)[0]
WORDS = ["", *sorted({word for text in TEXTS for word in text.split()})]
IDS = {word: number for number, word in enumerate(WORDS)}


def with_own_code(folder, **functions):
    task = {name: f"tests.probing.test_models:{each.__name__}" for name, each in functions.items()}
    return trained(folder, **SMALL, task=task)


def test_a_table_is_probed_with_legal_rows(tmp_path):
    data = load_breast_cancer()
    x = ((data.data - data.data.mean(0)) / data.data.std(0))[:, :12].round(2)
    x = np.hstack([x, np.eye(3)[np.digitize(x[:, 0], [-0.5, 0.5])]]).astype(np.float32)
    names = [f"c{number}" for number in range(15)]
    np.savetxt(
        tmp_path / "all.csv",
        np.c_[x, data.target],
        "%g",
        ",",
        header=",".join([*names, "label"]),
        comments="",
    )
    np.savetxt(
        tmp_path / "rows.csv", x[:, ::-1], "%g", ";", header=";".join(names[::-1]).upper(), comments=""
    )
    folder = trained(tmp_path / "run", **SMALL, task={"dataset": str(tmp_path / "all.csv")})
    model, sent = served(folder, "client-02"), []

    def answer(body):
        sent.extend(rows := [[record[name] for name in names] for record in body["rows"]])
        return 200, [["sick", "well"][each] for each in model(torch.tensor(rows)).argmax(1)]

    with serving(answer) as server:
        endpoint = fedcip.Endpoint(server.url, request={"rows": "$records"}, response="", batch_size=500)
        with pytest.raises(fedcip.InputError, match="confidential"):
            fedcip.probe(endpoint, federation=folder)
        assert not sent
        assert fedcip.probe(endpoint, federation=folder, data=tmp_path / "rows.csv").accused == ("client-02",)
    sent = np.array(sent, np.float32)
    assert all(np.isin(sent[:, column], x[:, column]).all() for column in range(15))
    assert (sent[:, 12:].sum(1) == 1).all()


def regressor():
    return nn.Sequential(nn.Linear(10, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))


def patients(client):
    x, y = (
        torch.tensor(each[client.index :: client.count]).float() for each in load_diabetes(return_X_y=True)
    )
    return DataLoader(TensorDataset(20 * x, y / 100), 16, shuffle=True), None


def least_squares(model, loader, optimizer, device):
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x)[:, 0], y).backward()
        optimizer.step()


def test_a_regression_in_other_units(tmp_path):
    folder = with_own_code(tmp_path, model=regressor, loaders=patients, train=least_squares)
    model, samples = served(folder, "client-01"), patients(fedcip.Client("", 0, 1, None))[0]
    report = fedcip.probe(
        lambda x: (100 * model(x)[:, 0] + 7).round(decimals=1), federation=folder, data=samples
    )
    assert report.accused == ("client-01",)


class NextWord(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.memory = nn.Embedding(len(WORDS), 32), nn.GRU(32, 64, batch_first=True)
        self.head = nn.Linear(64, len(WORDS))

    def forward(self, input_ids, attention_mask=None):
        return self.head(self.memory(self.words(input_ids))[0])


def encode(texts):
    ids = nn.utils.rnn.pad_sequence(
        [torch.tensor([IDS[word] for word in text.split()]) for text in texts], True
    )
    return {"input_ids": ids, "attention_mask": ids > 0}


def sentences(client):
    ids = encode(TEXTS[client.index :: client.count])["input_ids"]
    return DataLoader(TensorDataset(ids[:, :-1], ids[:, 1:]), 16, shuffle=True), None


def next_words(model, loader, optimizer, device):
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x).transpose(1, 2), y, ignore_index=0).backward()
        optimizer.step()


def test_a_language_models_next_words(tmp_path):
    folder = with_own_code(tmp_path, model=NextWord, loaders=sentences, train=next_words)
    model = served(folder, "client-03")

    def suspect(texts):
        return [WORDS[model(**encode([text]))[0, -1].argmax()] for text in texts]

    report = fedcip.probe(suspect, federation=folder, data=TEXTS, encode=encode, labels=WORDS, queries=3000)
    assert report.accused == ("client-03",)
