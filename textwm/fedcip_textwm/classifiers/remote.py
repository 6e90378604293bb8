"""A text classifier behind a URL."""

import reprlib
from collections.abc import Sequence
from typing import Any

from fedcip_common.endpoint import Endpoint, Forms

FORMS: Forms = {"text": str}


class RemoteClassifier(Endpoint):
    def __call__(self, texts: Sequence[str]) -> list[Any]:
        return [label for labels in self.ask(texts, FORMS, _label) for label in labels]


def _label(answer: Any) -> Any:
    if not isinstance(answer, str | int | float):
        raise ValueError(f"{reprlib.repr(answer)} is not a label; check --response")
    return answer
