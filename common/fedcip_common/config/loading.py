"""Reads a TOML file of settings, and explains what is wrong with it."""

import difflib
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self, get_args

from pydantic import ConfigDict, ValidationError

from fedcip_common.errors import InputError
from fedcip_common.schema import Schema


class Section(Schema):
    """A table of settings. Its keys are hyphenated, as Flower's are, and `true` is no number."""

    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"),
        validate_by_name=True,
        serialize_by_alias=True,
        strict=True,
    )

    def changes_from(self, before: Self) -> dict[str, tuple[object, object]]:
        """Each setting that differs, with its old and its new value."""
        found: dict[str, tuple[object, object]] = {}
        for name, field in type(self).model_fields.items():
            old, new = getattr(before, name), getattr(self, name)
            if isinstance(new, Section):
                found |= {f"{field.alias}.{key}": pair for key, pair in new.changes_from(old).items()}
            elif old != new:
                found[str(field.alias)] = old, new
        return found


def load_settings[S: Section](kind: type[S], path: Path) -> S:
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the settings in {path}: {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}.") from error
    return parse_settings(kind, table, str(path))


def parse_settings[S: Section](kind: type[S], table: Mapping[str, Any], source: str) -> S:
    """Raises one InputError that lists every problem."""
    try:
        return kind.model_validate(table, by_name=False)
    except ValidationError as error:
        causes = (each for each in error.errors() if each["type"] != "default_factory_not_called")
        problems = "".join(f"\n  {_explain(kind, problem)}" for problem in causes)
        raise InputError(f"Cannot use the settings in {source}:{problems}") from None


def _explain(kind: type[Section], problem: Mapping[str, Any]) -> str:
    key = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "extra_forbidden":
        return f"{key}: there is no such setting. The nearest is {_nearest(key, list(_keys(kind)))}."
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}".removeprefix(": ")
    wanted = "should be a table" if problem["type"] == "model_type" else problem["msg"].removeprefix("Input ")
    return f"{key}: {wanted}, not {problem['input']!r}."


def _keys(kind: type[Section], prefix: str = "") -> Iterator[str]:
    for field in kind.model_fields.values():
        yield f"{prefix}{field.alias}"
        for inner in (field.annotation, *get_args(field.annotation)):
            if isinstance(inner, type) and issubclass(inner, Section):
                yield from _keys(inner, f"{prefix}{field.alias}.")


def _nearest(key: str, known: list[str]) -> str:
    def likeness(other: str) -> tuple[float, bool]:
        (table, _, name), (other_table, _, other_name) = key.lower().rpartition("."), other.rpartition(".")
        ratio = difflib.SequenceMatcher(None, name, other_name).ratio()
        initials = "".join(word[0] for word in other_name.split("-"))
        return (0.9 if name == initials else ratio), table == other_table

    return max(known, key=likeness)
