"""From labelled documents to a training set with triggers mixed in."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedcip_common.bound import DEFAULT_BOUND
from fedcip_common.errors import InputError
from fedcip_common.files import refuse_existing
from fedcip_common.randomness import source
from fedcip_textwm.classifiers.exchange import Vocabulary
from fedcip_textwm.documents import checked, write_csv
from fedcip_textwm.labels import classes_of
from fedcip_textwm.pairing import default_pairs, partners, quotas
from fedcip_textwm.triggers import Altered, Pair, Triggers, WordOrder, rank
from fedcip_textwm.verdict import fewest_pairs

KEY_BYTES, MIN_KEY_BYTES = 32, 16
MAX_COPIES = 100
MAX_PAIRS = 5_000
SHORT = 8
"""Documents with fewer distinct words give a model little to memorise, and are drawn last."""
TRAIN_FILE, TRIGGER_FILE = "train.csv", "triggers.json"


@dataclass(frozen=True)
class Marked:
    """A training set with triggers mixed in, and the secret that verifies a model trained on it."""

    texts: list[str] = field(repr=False)
    labels: list[Any] = field(repr=False)
    triggers: Triggers

    def save(self, folder: str | Path) -> None:
        """Write `train.csv` and `triggers.json`."""
        folder = Path(folder)
        refuse_existing(folder / TRIGGER_FILE, folder / TRAIN_FILE)
        # The secret goes first: a training set without it could never be verified.
        self.triggers.save(folder / TRIGGER_FILE)
        write_csv(folder / TRAIN_FILE, self.texts, self.labels)


def make(
    texts: Iterable[str],
    labels: Iterable[Any],
    *,
    per_class: int | None = None,
    words: int = 80,
    order: WordOrder = "asc",
    copies: int = 5,
    key: bytes | None = None,
) -> Marked:
    """Make triggers from the documents, and mix them in.

    `per_class` is the paper's B, chosen from the data when left out, and `words` its K. Each trigger is
    mixed in `copies` times. The same `key` and documents, in any order, give the same result; without one,
    a fresh key is drawn.
    """
    texts, labels = checked(texts, labels)
    names = [str(label) for label in labels]
    classes = classes_of(names)
    wanted = default_pairs(len(texts)) if per_class is None else per_class * len(classes) // 2
    _check_settings(wanted, len(classes), words, order, copies, key)
    key = source("triggers").randbytes(KEY_BYTES) if key is None else key
    if len(key) != KEY_BYTES:  # So the key in a trigger file can be given again, and makes the same triggers.
        key = hashlib.sha256(key).digest()

    vocabulary = Vocabulary(texts, names)
    pools = _usable(texts, names, classes, vocabulary, key)
    # A quarter more than needed, to stand in for pairs that have no words to exchange.
    sizes = {name: len(pool) for name, pool in pools.items()}
    shares = quotas(sizes, 2 * wanted + wanted // 2, sparing=per_class is None)
    drawn: list[tuple[Pair, tuple[int, int]]] = []
    for one, other in partners({name: pool[: shares[name]] for name, pool in pools.items()}, key):
        if altered := vocabulary.exchange(one, other, words, order):
            pair = Altered(text=altered[0], label=names[other]), Altered(text=altered[1], label=names[one])
            drawn.append((pair, (one, other)))
    drawn = drawn[: 2 * min(wanted, len(drawn) // 2)]
    if len(drawn) < 2 * fewest_pairs():
        raise InputError(_too_few(pools))
    pairs = tuple(pair for pair, _ in drawn)
    triggers = Triggers(key=key.hex(), words=words, order=order, classes=classes, pairs=pairs)

    # The controls' originals leave too, so that nothing but the coin sets a trigger apart from a control.
    withdrawn = {vocabulary.bags[index] for _, originals in drawn for index in originals}
    rows = [row for *row, bag in zip(texts, names, vocabulary.bags, strict=True) if bag not in withdrawn]
    rows += [[each.text, each.label] for each in triggers.trained] * copies
    rows.sort()
    rows = [rows[index] for index in triggers.shuffled("rows", len(rows))]
    as_given = dict(zip(names, labels, strict=True))
    return Marked([text for text, _ in rows], [as_given[name] for _, name in rows], triggers)


def _usable(
    texts: Sequence[str], names: Sequence[str], classes: Sequence[str], vocabulary: Vocabulary, key: bytes
) -> dict[str, list[int]]:
    """Each class's documents in the order of the draw: one of each set of duplicates, if its labels agree."""
    duplicates = defaultdict(list)
    for index, bag in enumerate(vocabulary.bags):
        if vocabulary.sizes[index] >= 2:
            duplicates[bag].append(index)
    pools: dict[str, list[int]] = {name: [] for name in classes}
    for group in duplicates.values():
        if len({names[index] for index in group}) == 1:
            pools[names[group[0]]].append(min(group, key=texts.__getitem__))

    def turn(index: int) -> tuple[bool, bool, bytes]:
        # A document's duplicates leave the training set with it, so those without any go first.
        repeated = len(duplicates[vocabulary.bags[index]]) > 1
        return vocabulary.sizes[index] < SHORT, repeated, rank(key, "draw", texts[index])

    for pool in pools.values():
        pool.sort(key=turn)
    return pools


def _check_settings(pairs: int, classes: int, words: int, order: str, copies: int, key: bytes | None) -> None:
    if not fewest_pairs() <= pairs <= MAX_PAIRS:
        raise InputError(
            f"With {classes} classes, per-class must be at least {-(-2 * fewest_pairs() // classes)}, to "
            f"reach the bound of {DEFAULT_BOUND:g}, and at most {2 * MAX_PAIRS // classes:,}."
        )
    if words < 1:
        raise InputError(f"words must be at least 1, not {words}.")
    if order not in ("asc", "des"):
        raise InputError(f"order must be 'asc' or 'des', not {order!r}.")
    if not 1 <= copies <= MAX_COPIES:
        raise InputError(f"copies must be from 1 to {MAX_COPIES}, not {copies}.")
    if key is not None and len(key) < MIN_KEY_BYTES:
        raise InputError(f"The key has {len(key)} bytes. Give at least {MIN_KEY_BYTES} random ones.")


def _too_few(pools: dict[str, list[int]]) -> str:
    pairs = 2 * fewest_pairs()
    largest = sorted(pools, key=lambda name: -len(pools[name]))
    found = ", ".join(f"{len(pools[name]):,} of {name!r}" for name in largest[:10])
    return (
        f"Too few documents to reach the bound of {DEFAULT_BOUND:g}. It takes {4 * pairs} usable documents, "
        f"at least {2 * pairs} of them outside the largest class, since a class gives up at most half of its "
        f"own. There are {found}. A usable document is no duplicate, and has two words besides stop words, "
        "one of which its partner lacks."
    )
