"""Labels are kept as text, since a file's `1` and a model's `1.0` must be one class."""

import re
import unicodedata
from collections.abc import Iterable

from fedcip_common.errors import InputError

MAX_CLASSES = 1_000


def spelling(label: object) -> str:
    """The form in which two labels are compared."""
    plain = unicodedata.normalize("NFKC", str(label)).strip().casefold()
    return re.sub(r"^(-?\d+)\.0+$|(?<=\w)\.$", r"\1", plain)


def classes_of(labels: Iterable[object], fewest: int = 2) -> tuple[str, ...]:
    """The distinct labels, sorted, so that a class has the same index whatever the order of the rows."""
    classes = sorted(set(map(str, labels)), key=_numbers_by_value)
    if len(classes) < fewest:
        raise InputError(f"At least two classes are needed, but the labels are {classes}.")
    if len(classes) > MAX_CLASSES:
        raise InputError(
            f"There are {len(classes):,} different labels, and the limit is {MAX_CLASSES:,}. "
            "Check that the label column holds classes."
        )
    seen: dict[str, str] = {}
    for name in classes:
        if not spelling(name):
            raise InputError("A label is blank. Label that document or remove it.")
        if (other := seen.setdefault(spelling(name), name)) != name:
            raise InputError(f"The labels {other!r} and {name!r} look like one class. Spell it one way.")
    return tuple(classes)


def sorted_labels(labels: Iterable[str]) -> tuple[str, ...]:
    """One spelling of each class, in an order that no spelling changes."""
    spelt = {spelling(each): re.sub(r"^(-?\d+)\.0+$", r"\1", each) for each in sorted(labels, reverse=True)}
    if all(re.fullmatch(r"-?\d{1,18}", each) for each in spelt):
        return tuple(spelt[each] for each in sorted(spelt, key=int))
    return tuple(spelt[each] for each in sorted(spelt))


def _numbers_by_value(name: str) -> tuple[int, str]:
    # Class "10" must come after class "9", where a model's tenth output would put it.
    return (len(name) if name.isdecimal() else 0, name)
