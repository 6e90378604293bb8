"""`no-evidence` is for a file that was read whole, and searched with all that an audit needs."""

import shutil
import zipfile

import numpy as np
import pytest
import safetensors.numpy

from fedcip.attacks.disguise import disguise
from harness.federations import final_copy, owner
from harness.service import in_thread


@pytest.fixture
def copy(federation):
    return safetensors.numpy.load_file(final_copy(federation, "client-03"))


def test_a_disguise_without_the_owners_copy_is_not_no_evidence(federation, copy, tmp_path, fedcip):
    kit = shutil.copytree(federation / "owner", tmp_path / "kit")
    (kit / "handover").mkdir()
    shutil.copy(federation / "server" / "ledger.jsonl", kit / "handover")
    disguised = disguise(copy, owner(federation).terms.symmetries, np.random.default_rng(0))
    safetensors.numpy.save_file(disguised, leak := tmp_path / "leak")
    assert "lacks the last checkpoint" in fedcip("trace", leak, "--federation", kit, expect=2)

    with in_thread(kit, tmp_path / "store") as tracer:
        assert tracer.upload("/api/audits", leak).status_code == 400
        assert tracer.add(case := tracer.open_case(), leak)["report"]["verdict"] == "not-examined"
        assert "could not be examined" in tracer.get(f"/cases/{case}").text
        fedcip("handover", federation, "--out", tmp_path / "whole.zip")
        assert tracer.upload("/api/ledger", tmp_path / "whole.zip").json()["has_owners_copy"]
        assert tracer.case(case)["report"]["accused"] == ["client-03"]


@pytest.mark.parametrize("packing", ["nibbles", "words", "stacked"])
def test_weights_in_a_packing_that_cannot_be_read(federation, copy, tmp_path, fedcip, packing):
    def packed(values):
        if packing == "stacked":
            return values.reshape(1, -1, 50)
        codes = (
            np.digitize(values, np.quantile(values, np.arange(1, 16) / 16)).astype(np.uint8).reshape(-1, 2)
        )
        pairs = codes[:, :1] << 4 | codes[:, 1:]
        return pairs if packing == "nibbles" else pairs.reshape(-1).view(np.int32).reshape(-1, 5)

    safetensors.numpy.save_file(
        {name: packed(each) for name, each in copy.items() if each.ndim == 2}, tmp_path / "q"
    )
    assert "packing or layout" in fedcip("trace", tmp_path / "q", "--federation", federation, expect=2)


def test_what_was_left_unread_is_named(federation, copy, tmp_path, fedcip):
    def refusal(path):
        return fedcip("trace", path, "--federation", federation, expect=2)

    head = {name: values for name, values in copy.items() if name.endswith("bias")}
    safetensors.numpy.save_file(head, shard := tmp_path / "model-00002-of-00002.safetensors")
    assert "1 of 2 shards" in refusal(shard)

    np.save(tmp_path / "labels.npy", np.arange(3))
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.write(tmp_path / "labels.npy", "labels.npy")
        archive.write(final_copy(federation, "client-03"), "model.safetensors")
    assert "sent to client-03" in fedcip("trace", tmp_path / "all.zip", "--federation", federation)

    (folder := tmp_path / "folder").mkdir()
    safetensors.numpy.save_file(head, folder / "head.safetensors")
    np.savez(folder / "body.npz", **copy)
    (folder / "body.npz").write_bytes((folder / "body.npz").read_bytes()[:-30])
    assert "'body.npz'" in refusal(folder)
