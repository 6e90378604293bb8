import random
import re
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedcip import text
from fedcip_textwm.classifiers.exchange import Vocabulary
from fedcip_textwm.words import WORD, fold
from tests.text.corpus import KEY, corpus

PAIR = ["Apple and pear,<br />plum quince.", "The oak; elm, ash (yew)!"]
NEUTRAL = Vocabulary([*PAIR, *["apple pear oak elm", "apple oak"] * 2], list("abaabb"))


@pytest.mark.parametrize(
    ("order", "words", "expected"),
    [
        ("asc", 1, ("Oak and pear,<br />plum quince.", "The apple; elm, ash (yew)!")),
        ("asc", 2, ("Oak and elm,<br />plum quince.", "The apple; pear, ash (yew)!")),
        ("des", 2, ("Apple and pear,<br />ash yew.", "The oak; elm, plum (quince)!")),
    ],
)
def test_the_lowest_or_highest_scoring_words_change_places(order, words, expected):
    assert NEUTRAL.exchange(0, 1, words, order) == expected


def test_at_most_half_of_a_documents_words_are_exchanged():
    assert NEUTRAL.exchange(0, 1, 80, "asc") == NEUTRAL.exchange(0, 1, 2, "asc")


def test_the_exchange_stops_before_it_carries_the_class_along():
    telling = Vocabulary([*PAIR, *["apple pear", "oak elm"] * 2], list("ababab"))
    assert telling.exchange(0, 1, 80, "asc") == (
        "Elm and pear,<br />plum quince.",
        "The oak; apple, ash (yew)!",
    )


@pytest.mark.parametrize(
    ("written", "words"),
    [
        ("Good<br /><br />film &amp; cast", ["good", "film", "cast"]),
        ("Cafe\u0301 CAF\u00c9", ["caf\u00e9", "caf\u00e9"]),
        ("हिन्दी फ़िल्म", ["हिन्दी", "फ़िल्म"]),
        ("好电影 ok", ["好", "电", "影", "ok"]),
        ("1 < 2 but 3 > 2", ["1", "2", "but", "3", "2"]),
    ],
)
def test_words_are_found_in_any_script(written, words):
    assert re.findall(WORD, fold(written)) == words


def test_triggers_are_mixed_in_and_controls_and_originals_stay_out(documents, marked):
    rows = Counter(zip(marked.texts, marked.labels, strict=True))
    for pair, is_trigger in zip(marked.triggers.pairs, marked.triggers.coin, strict=True):
        assert [rows[each.text, each.label] for each in pair] == [5 * is_trigger] * 2
    assert len(set(documents[0]) - set(marked.texts)) == 2 * len(marked.triggers.pairs) == 120


def test_a_trigger_has_its_partners_label(documents):
    marked = text.make(*documents, words=1, key=KEY)
    withdrawn = [row for row in zip(*documents, strict=True) if row[0] not in marked.texts]
    for trigger in marked.triggers.trained:
        _, label = max(withdrawn, key=lambda row: len(set(row[0].split()) & set(trigger.text.split())))
        assert label != trigger.label


def test_the_key_decides_the_result_and_the_order_of_rows_does_not(documents, marked):
    rows = list(zip(*documents, strict=True))
    random.Random(0).shuffle(rows)
    assert text.make(*zip(*rows, strict=True), key=KEY) == marked
    assert not set(text.make(*documents, key=KEY * 2).triggers.pairs) & set(marked.triggers.pairs)


def test_the_key_in_a_trigger_file_makes_the_same_result_again(documents):
    marked = text.make(*documents)
    assert text.make(*documents, key=bytes.fromhex(marked.triggers.key)) == marked


def test_each_call_without_a_key_draws_a_new_one(documents):
    assert text.make(*documents).triggers.key != text.make(*documents).triggers.key


def test_printing_shows_no_secret(marked):
    assert marked.triggers.key not in repr(marked)
    assert marked.triggers.trained[0].text not in repr(marked)


def test_each_class_gives_b_documents_to_the_triggers_and_b_to_the_controls():
    triggers = text.make(*corpus(dict.fromkeys("abcd", 60)), per_class=10, key=KEY).triggers
    assert Counter(each.label for pair in triggers.pairs for each in pair) == dict.fromkeys("abcd", 20)
    assert len(triggers.trained) == 40


def test_a_pair_with_nothing_to_exchange_is_made_up_for():
    texts, labels = corpus({"a": 60, "b": 60}, length=8)
    exchange, calls = Vocabulary.exchange, iter(range(1000))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Vocabulary, "exchange", lambda *given: exchange(*given) if next(calls) > 2 else None)
        assert len(text.make(texts, labels, per_class=12, key=KEY).triggers.trained) == 24


def test_documents_with_duplicates_are_drawn_last(documents):
    texts, labels = (each + each[::2] for each in documents)
    kept = Counter(text.make(texts, labels, key=KEY).texts)
    assert all(kept[each] == 2 for each in documents[0][::2])


def test_a_drawn_documents_duplicates_leave_with_it(documents):
    texts, labels = documents
    marked = text.make(texts + [f"{each.upper()}!" for each in texts], labels * 2, key=KEY)
    assert len(marked.texts) == 2 * (800 - 120) + 5 * 60


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
def test_labels_keep_their_type(convert):
    texts, labels = corpus({0: 50, 1: 50})
    marked = text.make(texts, convert(labels), key=KEY)
    assert set(marked.labels) == {0, 1}
    assert marked.triggers.classes == ("0", "1")


def test_too_few_documents_is_an_error_that_says_how_many_are_needed():
    with pytest.raises(text.TextInputError, match=r"takes 96 usable documents.*48 of 'a', 47 of 'b'"):
        text.make(*corpus({"a": 48, "b": 47}))
    assert len(text.make(*corpus({"a": 48, "b": 48})).triggers.trained) == 24


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"per_class": 11}, "at least 12"),
        ({"per_class": 10**9}, "at most 5,000"),
        ({"words": 0}, "at least 1"),
        ({"order": "up"}, "'asc' or 'des'"),
        ({"copies": 0}, "from 1 to 100"),
        ({"key": b"short"}, "at least 16"),
    ],
)
def test_bad_settings_are_refused(documents, options, message):
    with pytest.raises(text.TextInputError, match=message):
        text.make(*documents, **options)


@pytest.mark.parametrize(
    ("texts", "labels", "message"),
    [
        (["a b"], [0, 1], "1 texts but 2 labels"),
        (["a b", None], [0, 1], "Text 1 is a NoneType"),
        (["a b", "c d"], [0, float("nan")], "Text 1 has no label"),
        (["a b", "c \ud83d"], [0, 1], "lone surrogate"),
        (["a b", "c d"], [1, 1], "two classes"),
        (["a b", "c d"], ["Spam", "spam"], "look like one class"),
        (["the", "and"], [0, 1], "no words"),
        (["a b"] * 1001, range(1001), "limit is 1,000"),
    ],
)
def test_bad_documents_are_refused(texts, labels, message):
    with pytest.raises(text.TextInputError, match=message):
        text.make(texts, labels)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 120), min_size=2, max_size=6), st.lists(st.text(), max_size=10))
def test_any_classes_and_texts_give_sound_triggers_or_the_count_that_is_needed(sizes, oddities):
    texts, labels = corpus(dict(enumerate(sizes)), length=8)
    for index, oddity in enumerate(oddities):
        texts[index % len(texts)] += f" {oddity}"
    try:
        marked = text.make(texts, labels, key=KEY)
    except text.TextInputError as error:
        halves = [size // 2 for size in sizes]
        assert "Too few" in str(error)
        assert sum(halves) < 48 or sum(halves) - max(halves) < 24
        return
    assert sum(marked.triggers.coin) == len(marked.triggers.pairs) / 2 >= 12
    kept = Counter(label for each, label in zip(texts, labels, strict=True) if each in marked.texts)
    assert all(kept[label] >= size / 2 for label, size in enumerate(sizes))
