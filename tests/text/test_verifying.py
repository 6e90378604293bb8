import random
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import fisher_exact

from fedcip import text
from fedcip_textwm.verdict import fewest_pairs, fisher
from tests.text.corpus import knowing

seeded = settings(max_examples=30, derandomize=True, deadline=None, database=None)


@seeded
@given(st.integers(0, 40), st.integers(0, 40))
def test_the_p_value_is_fishers(triggers, controls):
    table = [[triggers, 40 - triggers], [controls, 40 - controls]]
    assert fisher(40, triggers, controls) / fisher_exact(table, "greater").pvalue == pytest.approx(1)


@seeded
@given(st.sets(st.integers(0, 7)), st.floats(0, 1))
def test_over_all_coins_no_classifier_beats_the_bound(matched, bound):
    hits = [len(matched & set(coin)) for coin in combinations(range(8), 4)]
    p_values = {each: fisher(4, each, len(matched) - each) for each in set(hits)}
    assert np.mean([p_values[each] <= bound for each in hits]) <= bound + 1e-12


def test_the_coin_is_fair(marked):
    fields = marked.triggers.model_dump()
    coins = np.array([text.Triggers(**fields | {"key": f"{key:064x}"}).coin for key in range(400)])
    assert np.abs(coins.mean(axis=0) - 0.5).max() < 0.1


def test_twelve_pairs_are_the_fewest_for_one_in_a_million():
    assert fewest_pairs() == 12
    assert fisher(12, 12, 0) < 1e-6 < fisher(11, 11, 0)


def test_a_classifier_that_knows_the_triggers_is_verified(marked):
    finding = text.verify(marked.triggers, knowing(marked.triggers), commitment=marked.triggers.commitment)
    assert (finding.verdict, finding.triggers.rate, finding.controls.rate) == ("verified", 1, 0)


def test_classifiers_that_never_saw_the_coin_give_no_evidence(documents, model):
    chance = random.Random(0)
    suspects = [
        model,  # Marked, with another key.
        lambda texts: ["good"] * len(texts),
        lambda texts: chance.choices(["bad", "good"], k=len(texts)),
        lambda texts: ["bad" if label == "good" else "good" for label in model(texts)],
    ]
    for _ in range(5):
        triggers = text.make(*documents, key=chance.randbytes(32)).triggers
        assert all(text.verify(triggers, suspect).p_value > 1e-3 for suspect in suspects)


def test_the_papers_threshold_is_reported_and_decides_nothing(marked):
    finding = text.verify(marked.triggers, lambda texts: ["good"] * len(texts), threshold=0.5)
    assert (finding.threshold_met, finding.verdict) == (True, "no-evidence")


def test_the_order_of_queries_does_not_show_the_coin(marked):
    trained = {each.text for each in marked.triggers.trained}
    asked = []
    text.verify(marked.triggers, lambda texts: asked.extend(texts) or ["good"] * len(texts))
    assert len(set(asked)) == 120
    assert 20 < len(trained & set(asked[:60])) < 40


@pytest.mark.parametrize(
    ("answers", "labels"),
    [({"bad": " BAD", "good": "Good"}, None), ({"bad": 0.0, "good": 1.0}, {0: "bad", "1": "good"})],
)
def test_label_names_are_mapped(marked, answers, labels):
    def suspect(texts):
        return np.array([answers[label] for label in knowing(marked.triggers)(texts)])

    assert text.verify(marked.triggers, suspect, labels=labels).triggers.rate == 1


def test_a_class_that_the_data_lacks_is_a_miss_once_it_is_named(marked):
    finding = text.verify(marked.triggers, lambda texts: ["neutral"] * len(texts), labels={"neutral": ""})
    assert finding.triggers.rate == 0


@pytest.mark.parametrize(
    ("suspect", "message"),
    [
        (lambda texts: "good", "returned a str"),
        (lambda texts: ["good"], "1 labels for 120 texts"),
        (lambda texts: [None] * len(texts), "no label"),
        (lambda texts: ["LABEL_1"] * len(texts), "answered.*LABEL_1.*--label"),
        (lambda texts: np.full((len(texts), 2), 0.5), "answered"),
    ],
)
def test_an_unusable_answer_is_an_error_and_not_a_miss(marked, suspect, message):
    with pytest.raises(text.TextInputError, match=message):
        text.verify(marked.triggers, suspect)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bound": 1e-30}, "takes 52 trigger pairs, and there are 30"),
        ({"bound": 0.5}, "at most 0.05"),
        ({"threshold": 90}, "from 0 to 1"),
        ({"commitment": "0" * 64}, "not the one given"),
        ({"labels": {"1": "great"}}, "not among"),
    ],
)
def test_bad_settings_are_refused_before_any_trigger_is_shown(marked, options, message):
    with pytest.raises(text.TextInputError, match=message):
        text.verify(marked.triggers, lambda texts: pytest.fail("The suspect was asked."), **options)
