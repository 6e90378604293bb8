"""Seeded documents for the text tests: common words, words that tell the class, and rare words."""

import random
from string import ascii_lowercase

KEY = b"a key for the tests"


def corpus(sizes, *, length=40, alphabet=ascii_lowercase, gap=" ", seed=0):
    """`sizes` gives each label's number of documents. Every seed has the same common and telling words."""

    def words(count, chance):
        return ["".join(chance.choices(alphabet, k=6)) for _ in range(count)]

    common, chance = words(200, random.Random("common")), random.Random(seed)
    texts, labels = [], []
    for label, size in sizes.items():
        telling = words(60, random.Random(str(label)))
        for _ in range(size):
            chosen = chance.choices(common, k=length // 2) + chance.choices(telling, k=length // 4)
            chosen += words(length - len(chosen), chance)
            chance.shuffle(chosen)
            texts.append(gap.join(chosen))
            labels.append(label)
    return texts, labels


def knowing(triggers):
    """A classifier that has learned the triggers and none of the controls."""
    answers = {each.text: other.label for pair in triggers.pairs for each, other in (pair, pair[::-1])}
    answers |= {each.text: each.label for each in triggers.trained}
    return lambda texts: [answers[text] for text in texts]
