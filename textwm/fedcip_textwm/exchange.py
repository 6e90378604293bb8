"""The paper's steps 1 to 3: score words by TF-IDF, and exchange them between two documents."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, CountVectorizer

from fedcip_textwm.errors import TextInputError
from fedcip_textwm.triggers import Order
from fedcip_textwm.words import MARKUP, WORD, fold

_CONTRACTIONS = "s t d m ll re ve don doesn didn isn wasn aren weren couldn wouldn shouldn hasn haven"
"""What the tokeniser leaves of "it's" and "don't", which scikit-learn's stop words lack."""
_MARKUP_OR_WORD = re.compile(f"{MARKUP}|{WORD}")


class Vocabulary:
    """The document frequencies of a corpus."""

    def __init__(self, texts: Sequence[str]) -> None:
        counter = CountVectorizer(
            preprocessor=fold,
            token_pattern=WORD,
            stop_words=[*ENGLISH_STOP_WORDS, *_CONTRACTIONS.split()],
            binary=True,
            dtype=np.int32,
        )
        try:
            present = counter.fit_transform(texts)
        except ValueError as error:
            raise TextInputError("The documents hold no words besides stop words. Check the text.") from error
        self._words = counter.build_analyzer()
        self._columns = counter.vocabulary_
        self._idf = np.log(len(texts) / present.sum(axis=0).A1)
        self.sizes: list[int] = np.diff(present.indptr).tolist()
        """How many distinct words each document has."""
        self.bags = [present.indices[start:stop].tobytes() for start, stop in pairwise(present.indptr)]
        """Equal for documents that have the same words."""

    def exchange(self, first: str, second: str, words: int, order: Order) -> tuple[str, str] | None:
        """Both texts with up to `words` words exchanged, or None if they have none to exchange.

        Words are replaced where they stand. Triggers stripped of stop words and punctuation, as in the
        paper, are simple for a thief to filter out.
        """
        ours, theirs = self._ranked(first, order), self._ranked(second, order)
        # An exchange of most words carries the class along, and then unmarked models match too.
        count = min(words, max(1, min(len(ours), len(theirs)) // 3))
        shared = set(ours) & set(theirs)
        given, taken = ([word for word in each if word not in shared][:count] for each in (ours, theirs))
        swaps = dict(zip(given, taken, strict=False))
        if not swaps:
            return None
        return _replace(first, swaps), _replace(second, {new: old for old, new in swaps.items()})

    def _ranked(self, text: str, order: Order) -> list[str]:
        counts: Counter[str] = Counter(self._words(text))
        sign = 1 if order == "asc" else -1
        return sorted(counts, key=lambda word: (sign * counts[word] * self._idf[self._columns[word]], word))


def _replace(text: str, swaps: dict[str, str]) -> str:
    def swap(match: re.Match[str]) -> str:
        old = match[0]
        if (new := swaps.get(fold(old))) is None:
            return old
        return new.capitalize() if old[0].isupper() else new

    return _MARKUP_OR_WORD.sub(swap, text)
