"""Version 2 of the terms and checkpoints, and the formats that came with it. Never regenerate the sample.

It is a federation of three on a made-up table, with its model's code in the kits and one narrow matrix. It
was amended, and killed in round 2. `closed` has what came of resuming it. Its keys protect nothing.
"""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import fedcip
from fedcip.testing import run
from harness.federations import final_copy, history, owner

SAMPLE = Path(__file__).parents[1] / "frozen" / "federation-2"


@pytest.fixture
def folder(tmp_path):
    copy = shutil.copytree(SAMPLE, tmp_path / "run")
    for path in (copy / "paths.json", copy / "owner" / "config.json"):
        moved = path.read_text().replace("/srv/consortium/code", str(copy / "owner" / "code"))
        path.write_text(moved.replace("/srv/consortium", str(copy)))
    return copy


def test_a_leak_and_a_transcript_still_name_their_members():
    closed = SAMPLE / "closed"
    suspects = closed / "model.safetensors", *closed.glob("probes/transcript-*")
    report = fedcip.trace(*suspects, federation=SAMPLE / "owner", handover=closed / "handover")
    assert [(leak.kind, leak.accused) for leak in report.leaks] == [
        ("weights", ("south",)),
        ("probes", ("east",)),
    ]


def test_a_probing_goes_on_from_its_journal_without_a_query(folder):
    closed, asked = folder / "closed", []
    (transcript,) = closed.glob("probes/transcript-*")
    transcript.unlink()
    places = {"federation": folder / "owner", "handover": closed / "handover", "out": closed / "probes"}
    queries = int(transcript.stem.removeprefix("transcript-"))

    def suspect(rows):
        asked.append(rows)

    suspect.__qualname__ = "<lambda>"  # As the journal has it.
    report = fedcip.probe(suspect, data=folder / "loans.csv", queries=queries, **places)
    assert (report.accused, asked) == (("east",), [])


def test_the_run_resumes_to_its_amended_end_and_a_copy_predicts_from_raw_rows(folder):
    assert any(tensor.narrow for tensor in owner(folder).terms.layout.tensors)
    run(folder)
    assert [each.faults for each in history(folder).rounds] == [{}, {}]
    assert fedcip.trace(final_copy(folder, "north"), federation=folder).accused == ("north",)
    predicted = fedcip.predict(folder / "clients" / "north", folder / "loans.csv")
    assert (predicted["prediction"] == pd.read_csv(folder / "loans.csv")["label"]).mean() > 0.8
