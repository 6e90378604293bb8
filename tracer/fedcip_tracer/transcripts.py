"""A transcript: what a suspect was asked, what it answered, and the direction in which its weights lie.

It is a safetensors file that an audit takes in a suspect's place. Only the owner's signature makes it one, or
a leaker could dress a model as a transcript to have its weights passed over.
"""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import safetensors.numpy

from fedcip_common.crypto import keys
from fedcip_common.kit.terms import Terms
from fedcip_common.model.layout import Floats, Layout, Weights
from fedcip_common.schema import Schema
from fedcip_tracer.suspect.loading import Suspect

FORMAT = "fedcip-transcript/1"
LOOKS = 64
"""The most times that one probing may score its answers. Every threshold counts them all."""
_TENSORS = (FORMAT, "signature", "probes", "direction")


class Answer(Schema):
    label: str
    """As the suspect spells it, or the number that it predicts."""
    runner_up: str | None = None
    gap: float | None = None
    """Between the logits of the two, if it gives scores."""


class Form(Schema):
    """Of the probes."""

    kind: Literal["text", "array"]
    dtype: str = ""
    shape: tuple[int, ...] = ()


class Record(Schema):
    suspect: str
    form: Form
    labels: tuple[str, ...]
    """The names of the model's outputs."""
    answers: tuple[Answer, ...]
    looks: tuple[int, ...]
    """How many answers were new at each."""


@dataclass(frozen=True)
class Transcript:
    record: Record
    probes: bytes = field(repr=False)
    """Arrays end to end, or texts as a JSON list."""
    direction: Weights = field(repr=False)
    """For each carrier. It was worked out without any pattern."""

    def signed(self, terms: Terms, signing_key: bytes) -> bytes:
        direction = np.concatenate([self.direction[each.name].ravel() for each in terms.layout.carriers])
        parts = self.record.model_dump_json().encode(), self.probes, direction.astype("<f4").tobytes()
        contents = parts[0], keys.sign(signing_key, "transcript", _digests(*parts)), *parts[1:]
        return safetensors.numpy.save(
            {name: np.frombuffer(each, np.uint8) for name, each in zip(_TENSORS, contents, strict=True)}
        )


def read_transcript(suspect: Suspect, terms: Terms) -> Transcript | None:
    """None unless it is one that this federation's owner has signed."""
    if suspect.tensors.keys() != set(_TENSORS):
        return None
    record, signature, probes, direction = (suspect.tensors[name].raw().tobytes() for name in _TENSORS)
    if not keys.is_signed(terms.owner_key, "transcript", _digests(record, probes, direction), signature):
        return None
    return Transcript(
        Record.model_validate_json(record), probes, _by_carrier(np.frombuffer(direction, "<f4"), terms.layout)
    )


def _digests(*parts: bytes) -> bytes:
    return b"".join(map(keys.digest, parts))


def _by_carrier(values: Floats, layout: Layout) -> Weights:
    parts = np.split(values, np.cumsum([tensor.size for tensor in layout.carriers])[:-1])
    return {
        tensor.name: part.reshape(tensor.shape) for tensor, part in zip(layout.carriers, parts, strict=True)
    }
