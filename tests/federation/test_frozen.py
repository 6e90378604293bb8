"""What a release stored opens in every later one. Never regenerate a sample: add a folder for a new format.

Each sample is a federation of three that was halted once and then killed in round 3, with the ledger and one
final copy from after it had been resumed to its end. Its keys protect nothing.
"""

import shutil
from pathlib import Path

import pytest

from fedcip.provisioning import stored_config
from fedcip_common.progress import read_metrics
from fedcip_tracer.audit import audit
from fedcip_tracer.evidence import open_evidence
from tests.support.federations import final_copy, history, received, run, trace

pytestmark = pytest.mark.parametrize(
    "sample", [Path(__file__).parents[1] / "frozen" / "federation-1"], ids=lambda path: path.name
)


def test_old_leaks_still_trace(sample):
    report = audit(open_evidence(sample, sample / "closed"), [sample / "closed" / "model.safetensors"])
    assert (report.accused, report.leaks[0].cycle, report.leaks[0].wmdacc) == (("south",), 4, 1)
    assert trace(sample, *received(sample, "north")).candidates == ("north",)


def test_an_old_run_resumes_to_its_end(sample, tmp_path):
    folder = shutil.copytree(sample, tmp_path / "run")
    run(folder)
    assert [each.faults for each in history(folder).rounds] == [{}] * stored_config(
        folder / "owner"
    ).federation.rounds
    assert [each.round for each in read_metrics(folder / "server")] == [1, 2, 3, None]
    assert trace(folder, final_copy(folder, "east")).accused == ("east",)
