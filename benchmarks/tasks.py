"""Federations on real data that several benchmarks share: from scratch, fine-tuned, LoRA, and on tables."""

from functools import cache
from unittest import mock

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, StackDataset, TensorDataset

from benchmarks.federations import finished
from fedcip import text
from fedcip.api import configure
from fedcip_client.data.datasets import load_dataset

BERT = "google/bert_uncased_L-2_H-128_A-2"
TOKENS = 64
MOST_REVIEWS = {"train": 12_000, "test": 5000}
SHIRTS, TOPS = (6,), (0, 2, 3, 4, 6)


def resnet(classes):
    from examples.pretrained import pretrained

    return pretrained.build(classes).to(memory_format=torch.channels_last)


def transformer():
    from transformers import AutoModelForSequenceClassification, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    plain = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}  # So that twins differ less.
    return AutoModelForSequenceClassification.from_pretrained(BERT, num_labels=2, **plain)


def lora():
    from peft import LoraConfig, get_peft_model

    settings = LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16, target_modules=["query", "value"])
    return get_peft_model(transformer(), settings)


@cache
def _tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(BERT, truncation_side="left")


def tokenise(texts):
    """The end of each review, where its verdict is."""
    ends = [each[-6 * TOKENS :] for each in texts]
    return _tokenizer()(ends, padding=True, truncation=True, max_length=TOKENS, return_tensors="pt")


@cache
def _reviews(path):
    texts, labels = text.read(path)
    order = np.random.default_rng(0).permutation(len(texts))[: MOST_REVIEWS[path.name.split(".")[0]]]
    tokens = tokenise([texts[index] for index in order])
    return dict(tokens, labels=torch.tensor([int(labels[index]) for index in order]))


def reviews(client):
    def share(part):
        (path,) = client.data_dir.glob(f"{part}.csv*")
        return StackDataset(
            **{key: each[client.index :: client.count] for key, each in _reviews(path).items()}
        )

    return DataLoader(share("train"), 32, shuffle=True), DataLoader(share("test"), 250)


def _network(*widths):
    layers = [
        each for pair in zip((17, *widths), widths, strict=False) for each in (nn.Linear(*pair), nn.ReLU())
    ]
    return nn.Sequential(*layers, nn.Linear(widths[-1], 1))


def table_1k():
    return _network(32, 16)


def table_3k():
    return _network(64, 32)


def table_10k():
    return _network(128, 64)


@cache
def _table(folder, positives):
    """Seventeen pixels of Fashion-MNIST as columns. The rows of some classes are positives."""
    dataset = load_dataset("fashion-mnist", str(folder), None)
    train, test = (
        (
            torch.tensor(part.x.reshape(len(part), -1)).float(),
            torch.tensor(np.isin(part.y, positives)).float(),
        )
        for part in (dataset.train, dataset.test)
    )
    columns = np.linspace(0.15, 0.85, 17) * train[0].shape[1]
    known = train[0][:, columns.astype(int)]
    return [((x[:, columns.astype(int)] - known.mean(0)) / (known.std(0) + 1), y) for x, y in (train, test)]


def rows(client, positives=SHIRTS):
    train, test = (
        TensorDataset(x[client.index :: client.count], y[client.index :: client.count])
        for x, y in _table(client.data_dir, positives)
    )
    return DataLoader(TensorDataset(*train[:2000]), 64, shuffle=True), DataLoader(test, 2000)


def even_rows(client):
    return rows(client, TOPS)


def train_one_logit(model, loader, optimizer, device):
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(x.to(device))[:, 0], y.to(device)).backward()
        optimizer.step()


def auc(model, loader, device):
    scores, labels = zip(*((model(x.to(device))[:, 0].cpu(), y) for x, y in loader), strict=True)
    return roc_auc_score(torch.cat(labels), torch.cat(scores))


_PRECISION = "mixed" if torch.cpu._is_avx512_bf16_supported() else "auto"
_FINE_TUNING = {"clients": 6, "epochs": 1, "optimizer": "adam", "precision": _PRECISION}
_TABLE = {"loaders": rows, "train": train_one_logit, "evaluate": auc, "clients": 5, "fraction": 1.0}
_TABLE |= {"rounds": 15, "epochs": 1, "optimizer": "adam", "learning_rate": 0.003}
_MLP = {"model": "mlp", "dataset": "fashion-mnist", "epochs": 1, "rounds": 15}
_CNN = {"model": "cnn-bn", "dataset": "fashion-mnist", "epochs": 1}
TASKS = {
    "mlp-sgd": _MLP,
    "mlp-adam": _MLP | {"optimizer": "adam", "learning_rate": 1e-3},
    "mlp-crowd": _MLP | {"clients": 100, "learning_rate": 0.05},
    "cnn": _CNN | {"rounds": 20, "learning_rate": 0.03, "lr_schedule": "cosine"},
    "cnn-short": _CNN | {"rounds": 15},
    "resnet-short": _FINE_TUNING | {"model": resnet, "rounds": 6, "learning_rate": 2e-3},
    "resnet": _FINE_TUNING
    | {"model": resnet, "rounds": 12, "learning_rate": 3e-3, "lr_schedule": "cosine", "batch_size": 128},
    "transformer": _FINE_TUNING
    | {"model": transformer, "loaders": reviews, "rounds": 6, "learning_rate": 2e-4},
    "transformer-slow": _FINE_TUNING
    | {"model": transformer, "loaders": reviews, "rounds": 6, "learning_rate": 1e-5},
    "lora": _FINE_TUNING | {"model": lora, "loaders": reviews, "rounds": 7, "learning_rate": 3e-3},
    "table-1k": _TABLE | {"model": table_1k},
    "table-3k": _TABLE | {"model": table_3k},
    "table-10k": _TABLE | {"model": table_10k},
    "table-even": _TABLE | {"model": table_10k, "loaders": even_rows},
}


def finished_task(arguments, task, seed):
    """The data is Fashion-MNIST's folder, one of images for the ResNet, or one with IMDB's two CSV files."""
    place = {"dataset" if task.startswith("resnet") else "data_dir": arguments.data_dir}
    config = configure(None, TASKS[task] | place | {"seed": seed, "keep_received": True})
    with mock.patch("fedcip_client.member.Member._evaluate", return_value={}):  # Only the end's is wanted.
        return finished(config, arguments.runs / f"{task}-{seed}", arguments.most_rounds)
