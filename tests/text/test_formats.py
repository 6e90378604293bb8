"""Files made by an earlier release must verify for good. Never regenerate tests/frozen/text."""

import gzip
import json
from pathlib import Path

import pytest
import safetensors.numpy

from fedcip import text
from fedcip_textwm import answers

FROZEN = Path(__file__).parents[1] / "frozen/text"


def test_the_frozen_triggers_and_model_give_the_frozen_finding(command, tmp_path):
    (tmp_path / "model").write_bytes(gzip.decompress((FROZEN / "model.safetensors.gz").read_bytes()))
    options = "--model", tmp_path / "model", "--threshold", 0.9, "--json"
    status, out, _ = command("verify", FROZEN / "triggers.json", *options)
    expected = json.loads((FROZEN / "finding.json").read_bytes())
    assert (status, json.loads(out)) == (0, expected | {"p_value": pytest.approx(expected["p_value"])})


def test_the_frozen_answers_give_the_frozen_finding():
    content = safetensors.numpy.load_file(FROZEN / "answers.safetensors")[answers.FORMAT]
    finding = answers.Answers.model_validate_json(content.tobytes()).finding()
    assert finding.p_value == pytest.approx(json.loads((FROZEN / "finding.json").read_bytes())["p_value"])


def test_the_coin_still_picks_the_pairs_that_were_trained_on():
    triggers, trained = text.Triggers.load(FROZEN / "triggers.json"), text.read(FROZEN / "train.csv")
    assert tuple(first.text in trained.texts for first, _ in triggers.pairs) == triggers.coin


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda content: content["pairs"].reverse(), "changed after its commitment"),
        (lambda content: content["pairs"][0][0].update(text="other"), "changed after its commitment"),
        (lambda content: content.update(key="0" * 64), "changed after its commitment"),
        (lambda content: content["pairs"].pop(), "two equal halves"),
        (lambda content: content.pop("commitment"), "no commitment"),
        (lambda content: content.update(format="fedcip-text-triggers/2"), "this release reads .format"),
    ],
)
def test_an_edited_trigger_file_is_refused(tmp_path, edit, message):
    content = json.loads((FROZEN / "triggers.json").read_bytes())
    edit(content)
    (tmp_path / "triggers.json").write_text(json.dumps(content))
    with pytest.raises(text.TextInputError, match=message):
        text.Triggers.load(tmp_path / "triggers.json")
