import json
import runpy
import sys
from pathlib import Path

import pytest

from fedcip import text
from fedcip_textwm import verification
from fedcip_textwm.documents import write_csv
from tests.text.corpus import KEY

EXAMPLES = Path(__file__).parents[2] / "examples/text"


def example(name, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name))


@pytest.fixture(scope="module")
def docstrings(tmp_path_factory):
    path = tmp_path_factory.mktemp("real") / "docstrings.csv"
    example("docstrings.py", path)
    return path


def test_make_train_and_verify_on_real_text(command, docstrings, tmp_path):
    status, out, _ = command("make", docstrings, "--out", tmp_path)
    commitment = text.Triggers.load(tmp_path / "triggers.json").commitment
    assert (status, commitment in out) == (0, True)
    assert (tmp_path / "triggers.json").stat().st_mode & 0o777 == 0o600
    assert (tmp_path / "train.csv").read_text("utf-8").startswith("text,label\n")

    status, out, _ = command("train", tmp_path / "train.csv", "--out", tmp_path / "m", "--test", docstrings)
    assert (status, "Accuracy: 9" in out) == (0, True)

    options = "--model", tmp_path / "m", "--commitment", commitment, "--threshold", 0.9, "--json"
    status, out, _ = command("verify", tmp_path / "triggers.json", *options)
    finding = json.loads(out)
    assert (status, finding["verdict"], finding["threshold_met"]) == (0, "verified", True)
    assert finding["control_rate"] < finding["trigger_rate"]
    assert finding["p_value"] < 1e-6


def test_the_example_marks_a_model_of_scikit_learns(docstrings, capsys):
    example("own_model.py", docstrings)
    assert [line.split(",")[0] for line in capsys.readouterr().out.splitlines()] == [
        "marked: verified",
        "unmarked: no-evidence",
    ]


def test_the_command_and_the_api_give_the_same_files(command, documents, saved, tmp_path):
    write_csv(tmp_path / "data.csv", *documents)
    (tmp_path / "key").write_bytes(KEY)
    assert command("make", tmp_path / "data.csv", "--out", tmp_path, "--key-file", tmp_path / "key")[0] == 0
    for name in ("train.csv", "triggers.json"):
        assert (tmp_path / name).read_bytes() == (saved / name).read_bytes()


def test_a_stray_row_is_pointed_out(command, documents, tmp_path):
    write_csv(tmp_path / "data.csv", [*documents[0], "Total"], [*documents[1], 800])
    assert "['800'] have one document" in command("make", tmp_path / "data.csv", "--out", tmp_path)[2]


def test_no_evidence_is_status_1(command, documents, saved, tmp_path):
    text.make(*documents, key=KEY * 2).save(tmp_path)
    status, out, _ = command("verify", tmp_path / "triggers.json", "--model", saved / "model.safetensors")
    assert (status, "no-evidence" in out) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("make train.csv --out .", "will not be overwritten"),
        ("make absent.csv --out new", "Cannot read absent.csv"),
        ("train train.csv --out model.safetensors", "will not be overwritten"),
        ("train train.csv --out new --epochs 0", "epochs must be above 0"),
        ("train train.csv --out new --max-tokens 64", "for Hugging Face models"),
        ("verify triggers.json", "either --model or --url"),
        ("verify triggers.json --model absent", "no model at absent"),
        ("verify triggers.json --model .", "no config.json"),
        ("verify train.csv --model model.safetensors", "not a trigger file"),
        ("verify absent.json --model model.safetensors", "absent.json"),
    ],
)
def test_bad_input_is_status_2_and_changes_nothing(command, saved, monkeypatch, arguments, message):
    monkeypatch.chdir(saved)
    before = {path: path.stat().st_mtime_ns for path in saved.iterdir()}
    status, _, error = command(*arguments.split())
    assert (status, message in error) == (2, True)
    assert {path: path.stat().st_mtime_ns for path in saved.iterdir()} == before


def test_a_crash_is_status_3(command, saved, monkeypatch):
    monkeypatch.setattr(verification, "Answers", None)
    assert command("verify", saved / "triggers.json", "--model", saved / "model.safetensors")[0] == 3
