"""The parts of a data set for training and for testing: as a folder names them, or drawn."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedcip_common.errors import InputError
from fedcip_common.files import visible

TRAINING = ("train", "training", "train_set", "training_set", "trainset", "seg_train")
TESTING = ("test", "testing", "test_set", "testset", "seg_test", "val", "valid", "validation", "dev", "eval")
"""The first that is there is used."""
FILES = (".csv", ".tsv", ".txt", ".jsonl", ".json", ".parquet", ".pq")


class Splits(NamedTuple):
    train: Path
    test: Path | None = None
    unused: tuple[Path, ...] = ()

    def notes(self) -> list[str]:
        names = ", ".join(each.name for each in self.unused[:10])
        return [f"Not used, beside {self.train.name}: {names}."] if self.unused else []


def find_splits(path: Path) -> Splits:
    """Folders, or files such as train.csv.gz. Without them, `path` is the part for training."""
    entries = visible(path) if path.is_dir() else []
    train, test = (_part(entries, names) for names in (TRAINING, TESTING))
    if train and (
        test or train.is_file() or any(map(Path.is_dir, visible(train)))
    ):  # Or it is a class of trains.
        if not (test and train.is_dir()) or any(map(Path.is_dir, visible(train))):
            return Splits(train, test, tuple(each for each in entries if each not in (train, test)))
        raise InputError(f"{train} has no folder for each class, so its samples have no labels.")
    if test and test.is_dir() and any(map(Path.is_dir, visible(test))):
        raise InputError(f"{path} has the part {test.name}, and none for training. Call that `train`.")
    return Splits(path)


def _part(entries: list[Path], names: tuple[str, ...]) -> Path | None:
    for name in names:
        for fits in _KINDS:
            found = [
                each
                for each in entries
                if each.name.casefold().replace("-", "_").partition(".")[0] == name and fits(each)
            ]
            if len(found) > 1:
                raise InputError(
                    f"{found[0].parent} holds both {found[0].name} and {found[1].name}. Keep one of them "
                    "there."
                )
            if found:
                return found[0]
    return None


def is_data_file(path: Path) -> bool:
    return path.is_file() and Path(path.name.lower().removesuffix(".gz")).suffix in FILES


_KINDS: tuple[Callable[[Path], bool], ...] = Path.is_dir, is_data_file


def held_out(y: NDArray[Any], seed: int | None) -> NDArray[np.bool_]:
    """A tenth, drawn at random from each class, or along the numbers' range. No class is held out whole."""
    tenths = np.arange(len(y)) % 10 == 9
    if seed is None:
        return tenths
    keys = y.reshape(len(y), -1)[:, 0]
    order = np.random.default_rng([seed, 2]).permutation(len(y))
    order = order[np.argsort(keys[order], kind="stable")]
    if y.dtype.kind != "f":
        _, classes, sizes = np.unique(keys[order], return_inverse=True, return_counts=True)
        tenths &= sizes[classes] > 1
    chosen = np.zeros(len(y), bool)
    chosen[order[tenths]] = True
    return chosen
