"""The paper's steps 1 to 3: score words by TF-IDF, and exchange them between two documents."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise, takewhile

import numpy as np
from scipy.sparse import csr_matrix
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, CountVectorizer

from fedcip_common.errors import InputError
from fedcip_textwm.triggers import WordOrder
from fedcip_textwm.words import MARKUP, WORD, fold

_CONTRACTIONS = "s t d m ll re ve don doesn didn isn wasn aren weren couldn wouldn shouldn hasn haven"
"""What the tokeniser leaves of "it's" and "don't", which scikit-learn's stop words lack."""
_MARKUP_OR_WORD = re.compile(f"{MARKUP}|{WORD}")


class Vocabulary:
    """The document frequencies of a corpus, in all and by class."""

    def __init__(self, texts: Sequence[str], labels: Sequence[str]) -> None:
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
            raise InputError("The documents hold no words besides stop words. Check the text.") from error
        self._texts, self._present = texts, present
        _, self._groups, self._class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
        members = csr_matrix((np.ones(len(texts), np.int32), (self._groups, np.arange(len(texts)))))
        self._by_class = members @ present
        self._words = counter.build_analyzer()
        self._columns = counter.vocabulary_
        self._idf = np.log(len(texts) / self._by_class.sum(axis=0).A1)
        self.sizes: list[int] = np.diff(present.indptr).tolist()
        """How many distinct words each document has."""
        self.bags = [present.indices[start:stop].tobytes() for start, stop in pairwise(present.indptr)]
        """Equal for documents that have the same words."""

    def exchange(self, first: int, second: int, words: int, order: WordOrder) -> tuple[str, str] | None:
        """Two documents with up to `words` words exchanged, or None if they have none to exchange.

        Words are replaced where they stand. Triggers stripped of stop words and punctuation, as in the
        paper, are simple for a thief to filter out.
        """
        ours, theirs = (self._ranked(self._texts[index], order) for index in (first, second))
        count = min(words, len(ours) // 2, len(theirs) // 2)
        shared = set(ours) & set(theirs)
        given, taken = ([word for word in each if word not in shared][:count] for each in (ours, theirs))
        swaps = list(zip(given, taken, strict=False))
        if not swaps:
            return None
        # Words that carry the class along make the controls match too, which weakens the evidence. So the
        # exchange stops while the clearer document still has half of its lean towards its own class.
        lean = self._leans(ours + theirs, first, second)
        spare = max(sum(map(lean.__getitem__, ours)), -sum(map(lean.__getitem__, theirs))) / 2
        moved = accumulate(lean[old] - lean[new] for old, new in swaps)
        swaps = swaps[: max(1, len(list(takewhile(lambda total: total <= spare, moved))))]
        return (
            _replace(self._texts[first], dict(swaps)),
            _replace(self._texts[second], {new: old for old, new in swaps}),
        )

    def _leans(self, words: list[str], first: int, second: int) -> dict[str, float]:
        """Each word's naive Bayes log odds for the first document's class, going by the other documents."""
        columns = [self._columns[word] for word in words]
        rates = []
        for index in (first, second):
            group = self._groups[index]
            others = self._by_class[group, columns] - self._present[index, columns]
            rates.append(others.toarray()[0] / self._class_sizes[group] + 1 / len(self._texts))
        return dict(zip(words, np.log(rates[0] / rates[1]).tolist(), strict=True))

    def _ranked(self, text: str, order: WordOrder) -> list[str]:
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
