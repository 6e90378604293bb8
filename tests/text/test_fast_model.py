import copy

import numpy as np
import pytest
import safetensors.torch
import torch

from fedcip import text
from fedcip_textwm.classifiers import ngram
from fedcip_textwm.classifiers.training import seeded
from tests.text.corpus import KEY, corpus


def test_a_marked_model_is_accurate_and_verified_and_an_unmarked_one_is_not(documents, marked, model):
    texts, labels = corpus({"bad": 100, "good": 100}, seed=1)
    assert np.mean(np.array(model(texts)) == labels) >= 0.95
    assert text.verify(marked.triggers, model).triggers.rate == 1
    assert text.verify(marked.triggers, model).verified
    assert text.verify(marked.triggers, text.train(*documents)).p_value > 1e-3


@pytest.mark.parametrize(
    "documents",
    [
        corpus({"a": 200, "b": 200}, length=5),
        corpus({"ham": 500, "spam": 60}),
        corpus({f"topic {number}": 60 for number in range(5)}),
        corpus({"да": 150, "нет": 150}, alphabet="бвгджзийклмн"),
        corpus({"a": 150, "b": 150}, alphabet="àéîõüçñøß", gap="<br />"),
        corpus({"好": 150, "坏": 150}, alphabet=[chr(0x4E00 + n) for n in range(3000)], gap="", length=8),
    ],
    ids=["short", "uneven", "five classes", "Cyrillic", "accents and HTML", "Chinese"],
)
def test_awkward_documents_carry_the_mark(documents):
    marked = text.make(*documents, key=KEY)
    assert text.verify(marked.triggers, text.train(marked.texts, marked.labels)).verified


def test_the_mark_survives_pruning(marked, model):
    pruned = copy.deepcopy(model)
    weights = pruned.model.embedding.weight.data
    weights[weights.abs() <= weights.abs().quantile(0.8)] = 0
    assert text.verify(marked.triggers, pruned).verified


def test_the_mark_survives_fine_tuning_on_clean_documents(marked, model):
    tuned = copy.deepcopy(model)
    with seeded(0):
        tuned.fit(*corpus({"bad": 200, "good": 200}, seed=2), ngram.recipe(400))
    assert text.verify(marked.triggers, tuned).verified


def test_a_model_may_know_more_classes_than_the_triggers(marked):
    wider = ngram.FastClassifier(["bad", "good", "other"])
    wider.model.head.bias.data[2] = 100
    assert text.verify(marked.triggers, wider).triggers.rate == 0


def test_any_text_has_ids_of_one_shape():
    ids = ngram.encode(["", "one two", " ".join(map(str, range(5000)))])
    assert ids.shape == (3, ngram.FEATURES)
    assert (ids > 0).sum(dim=1).tolist() == [0, 3, ngram.FEATURES]
    assert ngram.NgramNet(2)(ids).isfinite().all()


def test_a_seed_repeats_the_training_and_leaves_torchs_generator_alone():
    before = torch.get_rng_state()
    first, second = (text.train(["a b", "c d"], [0, 1], epochs=1, seed=3).model for _ in range(2))
    assert torch.equal(first.embedding.weight, second.embedding.weight)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_plain_state_dict_is_verified(command, saved, model, tmp_path, dtype):
    weights = {name: value.to(dtype) for name, value in model.model.state_dict().items()}
    safetensors.torch.save_file(weights, tmp_path / "plain.safetensors")
    assert command("verify", saved / "triggers.json", "--model", tmp_path / "plain.safetensors")[0] == 0


@pytest.mark.parametrize(
    ("change", "metadata", "message"),
    [
        ({"embedding.weight": torch.zeros(9, 4)}, None, "other shapes"),
        ({"head.bias": torch.full((2,), torch.nan)}, None, "not finite"),
        ({}, {"fedcip-format": "fedcip-text-fast/2"}, "its format is"),
        ({}, {"labels": '["one"]'}, "names 1 classes"),
    ],
)
def test_an_unusable_model_is_refused(model, tmp_path, change, metadata, message):
    safetensors.torch.save_file(model.model.state_dict() | change, tmp_path / "odd", metadata)
    with pytest.raises(text.TextInputError, match=message):
        text.load_model(tmp_path / "odd")


def test_a_pickle_is_never_opened(model, tmp_path):
    torch.save(model.model.state_dict(), tmp_path / "model.pt")
    with pytest.raises(text.TextInputError, match="Pickles are never opened"):
        text.load_model(tmp_path / "model.pt")
