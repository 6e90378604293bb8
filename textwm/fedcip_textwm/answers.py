"""What a suspect answered to the triggers and the controls, as a file that can be judged again."""

from typing import Self

import numpy as np
import safetensors.numpy
from pydantic import model_validator

from fedcip_common.bound import DEFAULT_BOUND
from fedcip_common.schema import Schema
from fedcip_textwm.triggers import Triggers
from fedcip_textwm.verdict import Finding, judge

FORMAT = "fedcip-text-answers/1"
"""The name of the file's one tensor, whose bytes are the JSON."""


class Answers(Schema):
    triggers: Triggers
    classes: tuple[str | None, ...]
    """What each answer means, for the documents of one pair after another."""

    @model_validator(mode="after")
    def _check_count(self) -> Self:
        if len(self.classes) != 2 * len(self.triggers.pairs):
            raise ValueError("each document must have one answer")
        return self

    def finding(self, bound: float = DEFAULT_BOUND, threshold: float | None = None) -> Finding:
        answers = iter(self.classes)
        matched = [sum(next(answers) == each.label for each in pair) for pair in self.triggers.pairs]
        return judge(self.triggers, matched, bound, threshold)

    def packed(self) -> bytes:
        """In safetensors, which a tracer takes as it takes a model."""
        return safetensors.numpy.save({FORMAT: np.frombuffer(self.model_dump_json().encode(), np.uint8)})
