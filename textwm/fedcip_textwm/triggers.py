"""The trigger file: the pairs, the key whose coin splits them into triggers and controls, and the commitment.

The coin is derived and never stored, so an edited file cannot move a pair to the other side unnoticed.
"""

import hashlib
import hmac
import json
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, ValidationError, model_validator

from fedcip_common.errors import InputError
from fedcip_common.files import write_durably
from fedcip_common.schema import Schema

MAX_FILE_BYTES = 2**28
WordOrder = Literal["asc", "des"]


def rank(key: bytes, purpose: str, item: str) -> bytes:
    """Sorting items by this shuffles them, independently for each purpose. No upgrade changes an HMAC."""
    return hmac.digest(key, f"fedcip-text/1/{purpose}/{item}".encode(), "sha256")


class Altered(Schema):
    """A document with some of its partner's words, and its partner's label."""

    text: str
    label: str


Pair = tuple[Altered, Altered]


class Triggers(Schema):
    """The secret that proves ownership."""

    format: Literal["fedcip-text-triggers/1"] = "fedcip-text-triggers/1"
    key: str = Field(pattern="^[0-9a-f]{64}$", repr=False)
    words: int
    order: WordOrder
    classes: tuple[str, ...]
    pairs: tuple[Pair, ...] = Field(repr=False)

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        if not self.pairs or len(self.pairs) % 2:
            raise ValueError("the pairs must split into two equal halves")
        if any(a.label == b.label or not {a.label, b.label} <= set(self.classes) for a, b in self.pairs):
            raise ValueError("each pair must have two of the classes as its labels")
        return self

    @cached_property
    def commitment(self) -> str:
        """SHA-256 of the canonical JSON. It is safe to publish, as the key hides everything else."""
        canonical = json.dumps(self.model_dump(), sort_keys=True, separators=(",", ":"))
        return hashlib.sha256(canonical.encode()).hexdigest()

    @cached_property
    def coin(self) -> tuple[bool, ...]:
        """For each pair, whether it is a trigger. Exactly half are; the rest are controls."""
        order = self.shuffled("coin", len(self.pairs))
        chosen = set(order[: len(order) // 2])
        return tuple(index in chosen for index in range(len(order)))

    @property
    def trained(self) -> list[Altered]:
        """The documents to train on."""
        return [each for pair, chosen in zip(self.pairs, self.coin, strict=True) if chosen for each in pair]

    def shuffled(self, purpose: str, count: int) -> list[int]:
        key = bytes.fromhex(self.key)
        return sorted(range(count), key=lambda index: rank(key, purpose, f"{self.commitment}/{index}"))

    def save(self, path: str | Path) -> None:
        content = {**self.model_dump(), "commitment": self.commitment}
        text = json.dumps(content, indent=1, ensure_ascii=False) + "\n"
        write_durably(Path(path), text.encode(), overwrite=False)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        path = Path(path)
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is not a trigger file: it is over {MAX_FILE_BYTES >> 20} MiB.")
        try:
            content = json.loads(path.read_bytes())
            if not isinstance(content, dict) or "commitment" not in content:
                raise ValueError("it has no commitment")
            recorded = content.pop("commitment")
            triggers = cls.model_validate(content)
        except ValidationError as error:
            first = error.errors()[0]
            field = ".".join(map(str, first["loc"])) or "pairs"
            raise InputError(
                f"{path} is not a trigger file that this release reads ({field}: {first['msg']})."
            ) from error
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{path} is not a trigger file ({error}). Give the triggers.json from `fedcip text make`."
            ) from error
        if triggers.commitment != recorded:
            raise InputError(f"{path} was changed after its commitment was made. Restore the original.")
        return triggers
