"""Asking a suspect about every trigger and control, and judging its answers."""

import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedcip_common.bound import DEFAULT_BOUND
from fedcip_common.errors import InputError
from fedcip_common.files import refuse_existing, write_durably
from fedcip_textwm.answers import Answers
from fedcip_textwm.documents import as_list
from fedcip_textwm.labels import spelling
from fedcip_textwm.triggers import Triggers
from fedcip_textwm.verdict import Finding, fewest_pairs

Classifier = Callable[[list[str]], Iterable[Any]]
"""Takes texts, and gives one label for each."""


def verify(
    triggers: Triggers,
    classifier: Classifier,
    *,
    labels: Mapping[Any, Any] | None = None,
    bound: float = DEFAULT_BOUND,
    threshold: float | None = None,
    commitment: str | None = None,
    queries: int | None = None,
    out: str | Path | None = None,
) -> Finding:
    """Test whether `classifier` learned from the triggers.

    `labels` maps the classifier's label names to the data's, or to "" for a class that the data lacks.
    `threshold` adds the paper's rule to the finding. `commitment` is the one that was published.
    `queries` is the most texts that may be sent. `out` keeps the answers, for a tracer's case.
    """
    if (needed := fewest_pairs(bound)) > len(triggers.pairs) // 2:
        raise InputError(
            f"A bound of {bound:g} takes {needed} trigger pairs, and there are {len(triggers.pairs) // 2}. "
            "Raise the bound, or make more triggers."
        )
    if threshold is not None and not 0 <= threshold <= 1:
        raise InputError(f"The threshold is a share from 0 to 1, not {threshold}.")
    if commitment is not None and commitment.strip().lower() != triggers.commitment:
        raise InputError(f"These triggers have the commitment {triggers.commitment}, not the one given.")
    if queries is not None and queries < 2 * len(triggers.pairs):
        raise InputError(
            f"Verifying takes {2 * len(triggers.pairs):,} queries, and the budget is {queries:,}."
        )
    if out:
        refuse_existing(Path(out))
    meanings = _meanings(triggers.classes, labels or {})
    # A model that names all of the data's classes may have more, as when other clients brought them.
    named = set(map(spelling, getattr(classifier, "classes", ())))
    if named >= set(map(spelling, triggers.classes)):
        meanings = dict.fromkeys(named) | meanings

    documents = [each for pair in triggers.pairs for each in pair]
    # The order is independent of the coin, so a suspect that keeps state learns nothing from it.
    order = triggers.shuffled("queries", len(documents))
    answers = _ask(classifier, [documents[index].text for index in order])
    if unknown := sorted({str(answer) for answer in answers if spelling(answer) not in meanings}):
        raise InputError(
            f"The classifier answered {reprlib.repr(unknown)}, but the data's labels are "
            f"{reprlib.repr(list(triggers.classes))}. Map each with --label THEIRS=OURS (`labels` in Python)."
        )
    by_document = dict(zip(order, answers, strict=True))
    classes = tuple(meanings[spelling(by_document[index])] for index in range(len(documents)))
    given = Answers(triggers=triggers, classes=classes)
    if out:
        write_durably(Path(out), given.packed(), overwrite=False)
    return given.finding(bound, threshold)


def _meanings(classes: Sequence[str], labels: Mapping[Any, Any]) -> dict[str, str | None]:
    """For each answer that the classifier may give, the class that it means."""
    ours = {spelling(name): name for name in classes}
    for name in labels.values():
        if spelling(name) and spelling(name) not in ours:
            raise InputError(f"A label is mapped to {name!r}, which is not among {list(classes)}.")
    return {**ours, **{spelling(theirs): ours.get(spelling(name)) for theirs, name in labels.items()}}


def _ask(classifier: Classifier, texts: list[str]) -> list[Any]:
    reply = classifier(texts)
    if isinstance(reply, str | Mapping) or not isinstance(reply, Iterable):
        raise InputError(f"The classifier returned a {type(reply).__name__}, not a list of labels.")
    answers = as_list(reply)
    if len(answers) != len(texts):
        raise InputError(f"The classifier gave {len(answers)} labels for {len(texts)} texts.")
    if None in answers:
        raise InputError(f"The classifier gave no label for {answers.count(None)} of the texts.")
    return answers
