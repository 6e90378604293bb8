"""Training and opening either kind of model."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedcip_common.errors import InputError
from fedcip_textwm.classifiers import huggingface, ngram
from fedcip_textwm.classifiers.training import Progress, seeded
from fedcip_textwm.documents import checked
from fedcip_textwm.labels import classes_of

Model = ngram.FastClassifier | huggingface.HuggingFaceClassifier


def train(
    texts: Iterable[str],
    labels: Iterable[Any],
    *,
    base: str | Path | None = None,
    epochs: int | None = None,
    learning_rate: float | None = None,
    batch_size: int | None = None,
    max_tokens: int | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> Model:
    """Train the fast model, or fine-tune the Hugging Face model `base`. Each has its own defaults."""
    texts, labels = checked(texts, labels)
    classes = classes_of(labels)
    given: dict[str, Any] = {"epochs": epochs, "learning_rate": learning_rate, "batch_size": batch_size}
    chosen = {name: value for name, value in given.items() if value is not None}
    recipe = replace(ngram.recipe(len(texts)) if base is None else huggingface.RECIPE, **chosen)
    if base is None and max_tokens is not None:
        raise InputError("max-tokens is for Hugging Face models. Name a base, or leave it out.")
    with seeded(seed):
        model: Model = (
            ngram.FastClassifier(classes)
            if base is None
            else huggingface.HuggingFaceClassifier.from_base(str(base), classes, max_tokens)
        )
        model.fit(texts, labels, recipe, progress)
    return model


def load_model(path: str | Path, classes: Sequence[str] = ()) -> Model:
    """Open a fast model's file or a Hugging Face folder. `classes` serve a fast model that names none."""
    path = Path(path)
    if not path.exists():
        raise InputError(f"There is no model at {path}.")
    if path.is_file():
        return ngram.FastClassifier.load(path, classes)
    if (path / "config.json").exists():
        return huggingface.HuggingFaceClassifier.load(path)
    raise InputError(f"{path} has no config.json, as a Hugging Face model would. Name the model's file.")
