"""A tiny BERT, built here, stands for the models on the Hub."""

import json
import shutil

import pytest
import safetensors.torch
import torch

from fedcip import text
from fedcip_textwm.classifiers.training import seeded
from tests.text.corpus import KEY, corpus

transformers = pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder with the base, the triggers, and the model tuned on them."""
    folder = tmp_path_factory.mktemp("bert")
    marked = text.make(*corpus({"bad": 130, "good": 130}, length=12), key=KEY)
    marked.save(folder)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(" ".join(marked.texts).split()))]
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    with seeded(0):
        base = transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes))
    base.save_pretrained(folder / "base")
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    tokenizer.save_pretrained(folder / "base")
    options = {"base": folder / "base", "learning_rate": 0.005, "epochs": 6, "max_tokens": 32}
    text.train(marked.texts, marked.labels, **options).save(folder / "model")
    return folder


@pytest.fixture
def suspect(trained, tmp_path):
    return shutil.copytree(trained / "model", tmp_path / "suspect")


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_tuned_model_is_verified(command, trained):
    assert command("verify", trained / "triggers.json", "--model", trained / "model")[0] == 0


def test_transformers_opens_the_saved_model_and_agrees(trained):
    texts = text.read(trained / "train.csv").texts[:20]
    ours = text.load_model(trained / "model")
    theirs = transformers.pipeline("text-classification", str(trained / "model"), device="cpu")
    assert ours(texts) == [each["label"] for each in theirs(texts)]
    assert ours.tokenizer.model_max_length == 32


def test_a_model_in_shards_is_verified(command, trained, suspect):
    (suspect / "model.safetensors").unlink()
    text.load_model(trained / "model").model.save_pretrained(suspect, max_shard_size="50KB")
    assert len(list(suspect.glob("*.safetensors"))) > 1
    assert command("verify", trained / "triggers.json", "--model", suspect)[0] == 0


@pytest.mark.parametrize("name", ["pytorch_model.bin", "adapter_model.bin", "shard.bin"])
def test_a_pickle_is_never_opened_however_the_folder_points_to_it(suspect, monkeypatch, name):
    weights = safetensors.torch.load_file(suspect / "model.safetensors")
    torch.save(weights, suspect / name)
    (suspect / "model.safetensors").unlink()
    if name == "adapter_model.bin":
        configure(suspect, transformers_weights=name)
    if name == "shard.bin":
        index = {"metadata": {}, "weight_map": dict.fromkeys(weights, name)}
        (suspect / "model.safetensors.index.json").write_text(json.dumps(index))
    monkeypatch.setattr(torch, "load", lambda *given, **options: pytest.fail("A pickle was opened."))
    with pytest.raises(text.TextInputError, match="pickles are never opened"):
        text.load_model(suspect)


def test_a_suspects_code_is_never_run(suspect):
    (suspect / "own.py").write_text(f"open({str(suspect / 'ran')!r}, 'w')")
    configure(suspect, model_type="own", auto_map={"AutoConfig": "own.Config"})
    with pytest.raises(text.TextInputError, match="custom code"):
        text.load_model(suspect)
    assert not (suspect / "ran").exists()


def test_a_model_without_a_head_is_refused(trained):
    with pytest.raises(text.TextInputError, match="not a trained classifier"):
        text.load_model(trained / "base")


def test_a_model_without_a_tokenizer_is_refused(suspect):
    for path in suspect.glob("token*"):
        path.unlink()
    with pytest.raises(text.TextInputError, match="no tokenizer"):
        text.load_model(suspect)
