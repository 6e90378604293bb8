"""Reads what a suspect answers, and works out which of the model's outputs each of its labels means."""

import reprlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from heapq import nlargest
from math import isfinite, log
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax

from fedcip.probing.surrogate import leading
from fedcip_common.model.layout import Floats
from fedcip_textwm.labels import spelling
from fedcip_tracer.transcripts import Answer

NAMES = ("label", "class", "name", "token_str", "token")
SCORES = ("score", "probability", "confidence", "logprob", "logit")
LONGEST_LABEL = 200
LEAST = 1e-30
UNLIKELY = 0.03
"""The chance that an answer is none that the surrogate thinks of."""
LEADING = 8
SAME_NAME, SAME_SPELLING, SAME_NUMBER = 3.0, 2.0, 1.0
"""What each adds to the log-likelihood of a meaning. A few answers outweigh it."""
LOYALTY = 0.7
"""What every answer adds to that first guess, unless clear probes speak against it. On ties, a damaged
model's answers fit other meanings a little better."""
CLEAR = 0.99
"""The least chance of a clear probe's best output."""


def read_answer(raw: Any) -> Answer:
    """A label or a number, all the scores, or labels with their scores. Raises ValueError for all else."""
    if isinstance(raw, np.ndarray) and raw.ndim == 1 and raw.size > 1 and raw.dtype.kind in "iuf":
        return _of_scores(range(len(raw)), raw.astype(np.float64))
    raw = raw.tolist() if hasattr(raw, "tolist") else raw
    if isinstance(raw, list | tuple) and len(raw) == 1 and not _is_scored(raw[0]):
        raw = raw[0]
    if isinstance(raw, Mapping) and (name := _first(raw, NAMES)) is not None:
        raw = name
    if _is_label(raw):
        return Answer(label=str(raw)[:LONGEST_LABEL])
    if isinstance(raw, Mapping):
        scored = list(raw.items())
    elif isinstance(raw, list | tuple) and all(map(_is_scored, raw)):
        scored = [
            (_first(each, NAMES), _first(each, SCORES)) if isinstance(each, Mapping) else each for each in raw
        ]
    elif isinstance(raw, list | tuple) and all(isinstance(each, str) for each in raw):
        return read_answer(raw[0])
    else:
        scored = list(enumerate(raw)) if isinstance(raw, list | tuple) else []
    if not scored or not all(_is_label(name) and isinstance(score, Real) for name, score in scored):
        raise ValueError(f"the answer {reprlib.repr(raw)} is no label, no number and no set of scores")
    return _of_scores([name for name, _ in scored], np.array([score for _, score in scored], np.float64))


def _of_scores(labels: Sequence[object], scores: Floats) -> Answer:
    if not np.isfinite(scores.max()):
        raise ValueError("an answer's scores hold NaN or infinity")
    order = np.argsort(-scores, kind="stable")[:2]
    names, best = [str(labels[index])[:LONGEST_LABEL] for index in order], scores[order]
    if scores.min() >= 0 and scores.sum() <= 1.05:  # Probabilities, perhaps rounded.
        best = np.log(best, where=best > 0, out=np.full_like(best, -np.inf))
    if len(best) < 2 or not isfinite(gap := float(best[0]) - float(best[1])):
        return Answer(label=names[0])
    return Answer(label=names[0], runner_up=names[1], gap=gap)


def _is_label(value: object) -> bool:
    return bool(value) if isinstance(value, str) else isinstance(value, Real) and isfinite(value)


def _is_scored(value: object) -> bool:
    if isinstance(value, Mapping):
        return _first(value, NAMES) is not None and _first(value, SCORES) is not None
    return isinstance(value, list | tuple) and len(value) == 2


def _first(record: Mapping[Any, Any], keys: Sequence[str]) -> Any:
    return next((record[key] for key in keys if key in record), None)


def numbers_in(answers: Sequence[Answer]) -> NDArray[np.float64] | None:
    """None unless they are a model's one output, rather than labels."""
    try:
        numbers = np.array([float(each.label) for each in answers])
    except ValueError:
        return None
    return numbers if np.isfinite(numbers).all() and np.unique(numbers).size > 2 else None


class Meanings:
    """The suspect may name or order its labels as it likes. Each gets the output that explains it best."""

    def __init__(self, names: Sequence[str]) -> None:
        self._votes: dict[str, defaultdict[int, float]] = {}
        self._guessed: dict[str, list[int]] = {}
        self._clear: defaultdict[str, Counter[int]] = defaultdict(Counter)
        """For each label, the best outputs of the clear probes that got it."""
        self._counts: Counter[str] = Counter()
        self._chances: defaultdict[int, float] = defaultdict(float)
        """Summed over all probes, for each output."""
        self._named = {name: index for index, name in enumerate(names)}
        self._spelt = {spelling(name): index for name, index in self._named.items()}

    def observe(self, answer: Answer, logits: Floats, spread: float) -> None:
        """`spread` is how far the suspect's margins may lie from these."""
        best = leading(logits, LEADING)
        for label in filter(None, (answer.label, answer.runner_up)):
            if label not in self._votes:
                self._votes[label] = guesses = self._first_guess(label, len(logits))
                self._guessed[label] = nlargest(1, guesses, guesses.__getitem__)
            votes = self._votes[label]
            for index, chance in zip(best, softmax(logits[best] / (spread + LEAST)), strict=True):
                if chance > CLEAR:
                    self._clear[label][int(index)] += 1
                votes[int(index)] += log(1 + chance / UNLIKELY)
                self._chances[int(index)] += chance
            self._counts[label] += 1
            best = best[1:]

    def outputs(self) -> dict[str, int]:
        """A label that is left over, such as "unsure", has none."""
        candidates = sorted({index for votes in self._votes.values() for index in votes})
        columns = {index: column for column, index in enumerate(candidates)}
        table = np.zeros((len(self._votes), len(candidates)), np.float32)
        for row, (label, votes) in zip(table, self._votes.items(), strict=True):
            row[[columns[index] for index in votes]] = list(votes.values())
            for index in self._guessed[label]:
                if 2 * self._clear[label][index] >= max(self._clear[label].values(), default=0):
                    row[columns[index]] += LOYALTY * self._counts[label]
        # A label that is given whatever the input would gather votes for every frequent output.
        usual = np.array([self._chances[index] for index in candidates]) / self._counts.total()
        by_chance = np.outer([self._counts[label] for label in self._votes], np.log1p(usual / UNLIKELY))
        labels = list(self._votes)
        chosen = zip(*linear_sum_assignment(table - by_chance, maximize=True), strict=True)
        return {labels[row]: candidates[column] for row, column in chosen if table[row, column]}

    def _first_guess(self, label: str, outputs: int) -> defaultdict[int, float]:
        spelt = spelling(label)
        number = int(spelt) if spelt.isdecimal() else None
        guesses = (
            (number, SAME_NUMBER),
            (self._spelt.get(spelt), SAME_SPELLING),
            (self._named.get(label), SAME_NAME),
        )
        return defaultdict(
            float, {index: bonus for index, bonus in guesses if index is not None and index < outputs}
        )
