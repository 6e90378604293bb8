"""The fast classifier: hashed words and word pairs, a narrow embedding and a linear head.

Hashing needs no vocabulary, which the clients of a federation could not share.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
from sklearn.feature_extraction.text import HashingVectorizer
from torch import nn

from fedcip_common.errors import InputError
from fedcip_common.files import write_durably
from fedcip_textwm.classifiers.training import Progress, Recipe, fit, targets_of
from fedcip_textwm.labels import MAX_CLASSES
from fedcip_textwm.words import WORD, fold

FORMAT = "fedcip-text-fast/1"
BUCKETS = 2**19
FEATURES = 1024
"""Ids in an encoded document. A longer one keeps those with the lowest hashes, a sample of the whole."""
_CHUNK = 4096


def recipe(documents: int) -> Recipe:
    """Few documents need smaller batches and longer steps.

    With Adam's usual epsilon, an n-gram seen once moves as far as a telling one, and a small class loses out.
    """
    batch_size = min(128, max(32, documents // 128))
    return Recipe(epochs=5, learning_rate=min(0.1, 2 / documents**0.5), batch_size=batch_size, epsilon=1e-5)


def encode(texts: Sequence[str]) -> torch.Tensor:
    """One row of distinct n-gram ids for each text, padded with zeros."""
    hasher = HashingVectorizer(
        preprocessor=fold, token_pattern=WORD, ngram_range=(1, 2), n_features=2**24, norm=None
    )
    ids = np.zeros((len(texts), FEATURES), np.int32)
    for start in range(0, len(texts), _CHUNK):
        hashed = hasher.transform(texts[start : start + _CHUNK])
        for row, hashes in enumerate(np.split(hashed.indices, hashed.indptr[1:-1]), start):
            ids[row, : len(hashes)] = hashes[:FEATURES] % (BUCKETS - 1) + 1
    return torch.from_numpy(ids)


class NgramNet(nn.Module):
    """Takes a batch of `encode`'s rows."""

    def __init__(self, classes: int, width: int | None = None) -> None:
        super().__init__()
        width = width or min(max(classes, 4), 32)
        self.embedding = nn.EmbeddingBag(BUCKETS, width, mode="sum")
        self.head = nn.Linear(width, classes)
        nn.init.normal_(self.embedding.weight, std=0.01)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        present = ids > 0
        counts = present.sum(dim=1)
        summed = self.embedding(ids[present].long(), counts.cumsum(0) - counts)
        logits: torch.Tensor = self.head(summed / counts.clamp(min=1).sqrt().unsqueeze(1))
        return logits


class FastClassifier:
    """The network and its class names. Call it with texts to get their labels."""

    def __init__(self, classes: Sequence[str], model: NgramNet | None = None) -> None:
        self.classes = tuple(classes)
        self.model = model or NgramNet(len(classes))

    def __call__(self, texts: Sequence[str]) -> list[str]:
        labels: list[str] = []
        with torch.inference_mode():
            for start in range(0, len(texts), _CHUNK):
                best = self.model(encode(texts[start : start + _CHUNK])).argmax(dim=1)
                labels += [self.classes[index] for index in best.tolist()]
        return labels

    def fit(
        self, texts: Sequence[str], labels: Sequence[Any], recipe: Recipe, progress: Progress | None = None
    ) -> None:
        targets, ids = targets_of(labels, self.classes), encode(texts)
        fit(self.model, lambda rows: self.model(ids[rows]), targets, recipe, progress)

    def save(self, path: str | Path) -> None:
        metadata = {"fedcip-format": FORMAT, "labels": json.dumps(self.classes)}
        write_durably(Path(path), safetensors.torch.save(self.model.state_dict(), metadata), overwrite=False)

    @classmethod
    def load(cls, path: Path, classes: Sequence[str] = ()) -> Self:
        """Open a saved state dict. If its class names were stripped, `classes` or numbers stand in."""
        try:
            with safetensors.safe_open(path, "pt") as file:
                recorded = file.metadata() or {}
                count, width = file.get_slice("head.weight").get_shape()
                shape = file.get_slice("embedding.weight").get_shape()
                if shape != [BUCKETS, width] or not width or not 2 <= count <= MAX_CLASSES:
                    raise ValueError("its tensors have other shapes")
            if recorded.get("fedcip-format", FORMAT) != FORMAT:
                raise ValueError(f"its format is {recorded['fedcip-format']!r}, not {FORMAT!r}")
            model = NgramNet(count, width)
            model.load_state_dict(safetensors.torch.load_file(path))
            stand_in = classes if len(classes) == count else range(count)
            names = [str(name) for name in json.loads(recorded.get("labels", "null")) or stand_in]
            if len(names) != count:
                raise ValueError(f"it names {len(names)} classes but has {count}")
        except (safetensors.SafetensorError, ValueError, TypeError, RuntimeError) as error:
            raise InputError(
                f"{path} is not a fast text model in safetensors form ({error}). Give a Hugging Face model "
                "as its folder, and verify any other by URL or from Python. Pickles are never opened."
            ) from error
        if not all(value.isfinite().all() for value in model.parameters()):
            raise InputError(f"{path} holds weights that are not finite, so it predicts nothing.")
        return cls(names, model)
