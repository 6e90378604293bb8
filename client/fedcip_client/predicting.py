"""A member's final copy in the forms that it works with: a module, predictions, or a Hugging Face folder."""

import logging
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import safetensors.torch
import torch
from torch import nn

from fedcip_client.data import unlabelled
from fedcip_client.data.batches import as_input, logits
from fedcip_client.data.reading import Reading
from fedcip_client.models import build_model
from fedcip_client.settings import local_settings
from fedcip_client.task import choose_device
from fedcip_common.config.loading import parse_settings
from fedcip_common.config.models import LocalSettings
from fedcip_common.errors import InputError
from fedcip_common.files import move_durably, refuse_existing, write_durably
from fedcip_common.kit.kits import FINAL_FILE, ClientKit
from fedcip_common.progress_bars import tracked
from fedcip_common.references import extend_import_path, users_code
from fedcip_common.tables import of_frame
from fedcip_textwm.documents import as_cell

BATCH = 256
MOST_PROBABILITIES = 100
"""With more classes, only the predicted one's is given."""


def load_model(kit: ClientKit) -> nn.Module:
    """On the CPU, in evaluation mode."""
    if not (path := kit.folder / FINAL_FILE).exists():
        raise InputError(
            f"{kit.folder} has no final copy. It comes at the end of the run, or from the owner's `fedcip "
            "reissue`."
        )
    extend_import_path(local_settings(kit).import_path)
    model = build_model(kit.terms.model, kit.terms.sample_shape, len(kit.terms.labels))
    with users_code(f"{path} is damaged, or not of the model that {kit.terms.model} builds here"):
        model.load_state_dict(safetensors.torch.load_file(path))
    return model.cpu().eval()


def save_pretrained(kit: ClientKit, out: Path) -> None:
    """A PEFT model gives a folder with its adapters alone."""
    refuse_existing(out)
    model: Any = load_model(kit)
    if not hasattr(model, "save_pretrained"):
        raise InputError(
            f"{kit.terms.model} is no Hugging Face or PEFT model. {kit.folder / FINAL_FILE} is its plain "
            "state dict."
        )
    if len(labels := kit.terms.labels) == getattr(model.config, "num_labels", None):
        model.config.id2label, model.config.label2id = (
            dict(enumerate(labels)),
            {label: n for n, label in enumerate(labels)},
        )
    out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".saving-", dir=out.parent) as aside:
        model.save_pretrained(Path(aside, "model"))
        move_durably(Path(aside, "model"), out)


def predict(kit: ClientKit, data: Any, encoding: str | None = None) -> pd.DataFrame:
    """`data` is a path, a data frame, an array or a list of texts."""
    terms, own = kit.terms, local_settings(kit).model_dump(exclude_none=True)
    settings = parse_settings(LocalSettings, own | ({"encoding": encoding} if encoding else {}), "the call")
    model, samples = load_model(kit).to(choose_device(settings.device)), _samples(kit, settings, data)
    for note in samples.notes:
        logging.getLogger(__name__).warning(note)
    inputs = samples.inputs
    if inputs.dtype == object:
        from fedcip_textwm.classifiers.ngram import encode  # Imports scikit-learn.

        inputs = encode(inputs.tolist()).numpy()
    if not len(inputs) or inputs.shape[1:] != (terms.sample_shape or inputs.shape[1:]):
        raise InputError(
            f"There are {len(inputs):,} samples of shape {inputs.shape[1:]}, and the model takes "
            f"{terms.sample_shape}."
        )
    with torch.no_grad(), users_code("The model fails on these samples"):
        starts = tracked(range(0, len(inputs), BATCH), "Predicting")
        parts = [
            logits(model, as_input(inputs[start : start + BATCH], model)).float().cpu() for start in starts
        ]
    results = _results(kit, torch.cat(parts).reshape(len(inputs), -1))
    keys = {f"given {name}" if name in results else name: values for name, values in samples.keys.items()}
    return pd.DataFrame(keys | results)


def write_predictions(path: Path, predictions: pd.DataFrame) -> None:
    cells = predictions.rename(columns=as_cell)
    for name in cells.select_dtypes(exclude="number"):
        cells[name] = cells[name].map(as_cell)
    write_durably(path, cells.to_csv(index=False).encode(errors="replace"), overwrite=False)


def _samples(kit: ClientKit, settings: LocalSettings, data: Any) -> unlabelled.Unlabelled:
    reading = Reading.of(kit.terms, kit.preparation, settings)
    is_prepared = isinstance(data, np.ndarray | torch.Tensor) or (
        isinstance(data, str | PathLike) and Path(data).suffix.lower() == ".npy"
    )
    if settings.loaders and not is_prepared:
        raise InputError(
            "This federation trains through task.loaders, so only your code knows how raw samples become the "
            "model's inputs. Give those inputs as an .npy file, or call the model that `fedcip.load_model` "
            "returns."
        )
    if reading.preparation and is_prepared:
        raise InputError("This federation trained on a table. Give its raw rows, as a file or a data frame.")
    if isinstance(data, str | PathLike):
        return unlabelled.read_unlabelled(Path(data), reading, kit.terms.sample_shape)
    if isinstance(data, pd.DataFrame):
        return unlabelled.of_table(of_frame(data, "The data frame"), reading)
    return unlabelled.of_array(np.asarray(data), reading)


def _results(kit: ClientKit, outputs: torch.Tensor) -> dict[str, Any]:
    if kit.terms.objective == "regression":
        values, target = outputs.double().numpy(), kit.preparation and kit.preparation.target
        values = values * target.scale + target.centre if target else values
        return {f"prediction {n + 1}" if n else "prediction": column for n, column in enumerate(values.T)}
    outputs = nn.functional.pad(outputs, (int(outputs.shape[1] == 1), 0))  # One logit is the second class's.
    labels = np.array(kit.terms.labels or [*map(str, range(outputs.shape[1]))], object)
    chances = outputs[:, : len(labels)].softmax(1).numpy()
    results = {"prediction": labels[chances.argmax(1)], "probability": chances.max(1)}
    each = zip(labels, chances.T, strict=True) if len(labels) <= MOST_PROBABILITIES else ()
    return results | {f"probability of {label}": column for label, column in each}
