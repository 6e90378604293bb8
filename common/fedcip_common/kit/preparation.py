"""How a table's columns become a model's inputs. It tells of the data, so the server's kit has none."""

from pathlib import Path
from typing import Literal

from fedcip_common.errors import InputError
from fedcip_common.kit.terms import Terms
from fedcip_common.schema import Schema

PREPARATION_FILE = "preparation.json"


class Number(Schema):
    """Its input is `(value - centre) / scale`."""

    name: str
    centre: float = 0
    scale: float = 1
    fill: float | None = None
    """Stands in for a gap. Without it, a gap is an error."""
    flags_gaps: bool = False
    """Whether a second input is 1 for a gap."""


class Category(Schema):
    """One input for each of its values. A value that is not among them leaves all at 0."""

    name: str
    values: tuple[str, ...]


class Preparation(Schema):
    format: Literal["fedcip-preparation/1"] = "fedcip-preparation/1"
    columns: tuple[Number | Category, ...]
    label: str | None = None
    target: Number | None = None
    """In a regression, what the model's output stands for."""


def read_preparation(kit: Path, terms: Terms) -> Preparation | None:
    """None unless the federation trains on a table. The first kits took its columns as they were."""
    if not terms.columns:
        return None
    if terms.format == "fedcip-terms/1":
        return Preparation(columns=tuple(Number(name=name) for name in terms.columns))
    try:
        return Preparation.model_validate_json((kit / PREPARATION_FILE).read_bytes())
    except FileNotFoundError, ValueError:
        raise InputError(f"{kit / PREPARATION_FILE} is missing, damaged or from a later release.") from None
