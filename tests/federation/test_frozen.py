"""What a release stored opens in every later one. Never regenerate a sample: add a folder for a new format.

Each sample is a federation of three that was halted once and then killed in round 3, with the ledger and one
final copy from after it had been resumed to its end. Its keys protect nothing.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import fedcip
from fedcip.provisioning import provision, stored_config
from fedcip.testing import run
from fedcip_common.kit.checkpoints import OLD_MAGIC, WRAPPED
from fedcip_common.kit.handover import hand_over
from fedcip_common.kit.progress import read_metrics
from fedcip_common.watermark.stamp import copied_tensors
from fedcip_tracer.audit import audit
from fedcip_tracer.evidence import open_evidence, open_scope
from harness.federations import final_copy, history, received, trace
from harness.leaks import served

pytestmark = pytest.mark.parametrize(
    "sample", [Path(__file__).parents[1] / "frozen" / "federation-1"], ids=lambda path: path.name
)


def test_old_leaks_still_trace(sample):
    report = audit(open_scope([sample], [sample / "closed"]), [sample / "closed" / "model.safetensors"])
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
    assert fedcip.probe(served(folder, "east"), federation=folder).accused == ("east",)


def test_an_old_hand_over_opens_and_is_wrapped_when_it_is_next_brought_up_to_date(sample, tmp_path):
    old = shutil.copytree(sample.parent / "handover-1", tmp_path / "handover")
    assert all(path.read_bytes().startswith(OLD_MAGIC) for path in old.glob("checkpoints/*"))
    before = open_evidence(sample, old).owners_copy
    hand_over(sample / "server", old)
    assert all(path.read_bytes().startswith(WRAPPED) for path in old.glob("checkpoints/*"))
    assert all(
        np.array_equal(before[name], each) for name, each in open_evidence(sample, old).owners_copy.items()
    )


def test_an_old_final_copy_is_known_for_one_without_a_stamp(sample):
    assert copied_tensors(safetensors.numpy.load_file(sample / "closed" / "model.safetensors"))


def test_an_old_run_has_a_successor(sample, tmp_path):
    run(old := shutil.copytree(sample, tmp_path / "old"))
    config = stored_config(old / "owner")
    provision(config, tmp_path / "new", old)
    run(tmp_path / "new")
    assert trace(old, final_copy(tmp_path / "new", "east")).accused == ("east",)
