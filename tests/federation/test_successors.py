"""A federation starts from its predecessor's model, and no member answers for another's leak."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import fedcip as api
from fedcip.testing import run
from fedcip_client.models import mlp
from fedcip_common.errors import InputError
from fedcip_common.kit.progress import read_metrics
from fedcip_common.watermark.stamp import copied_tensors
from harness.federations import final_copy, history, make, received, trace, trained
from harness.service import in_thread, ok
from tests.support import models
from tests.support.models import TINY

OLD, NEW = ["alice", "bob", "carol", "dave"], ["carol", "erin", "frank", "alice"]
EVERYONE = {"fraction": 1}


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    root = tmp_path_factory.mktemp("family")
    old = trained(root / "q1", federation={"clients": OLD} | EVERYONE, training={"epochs": 3})
    return SimpleNamespace(
        root=root, old=old, new=trained(root / "q2", after=old, federation={"clients": NEW} | EVERYONE)
    )


def test_a_successor_starts_where_its_predecessor_ended(family):
    before, after = read_metrics(family.old / "server"), read_metrics(family.new / "server")
    assert after[0].accuracy > before[-1].accuracy - 0.05 > before[0].accuracy + 0.3


def test_an_audit_of_either_covers_both(family):
    for asked in (family.old, family.new):
        for folder, names in ((family.old, OLD), (family.new, NEW)):
            for name in names:
                report = trace(asked, final_copy(folder, name))
                assert report.candidates == report.accused == (name,)
                assert f"{name} in {folder.name}" in report.summary and report.ledger.name == folder.name
                assert trace(asked, received(folder, name)[0]).leaks[0].recipient == name


def test_a_missing_relative_is_an_error_and_never_a_finding(family, tmp_path, fedcip):
    root = shutil.copytree(family.root, tmp_path / "moved")
    leak = shutil.copy(final_copy(root / "q2", "erin"), tmp_path / "leak")
    for link in root.glob("*/owner/relatives/*.json"):  # As on a host that never had the first paths.
        link.write_text(link.read_text().replace(str(family.root), str(tmp_path / "gone")))
    assert trace(root / "q1", leak).accused == ("erin",), "the two can move together"
    away = shutil.move(root / "q2", tmp_path / "away")
    assert "another --federation" in fedcip("trace", leak, "--federation", root / "q1", expect=2)
    assert trace(root / "q1", final_copy(root / "q1", "bob")).accused == ("bob",)
    assert "predecessor" in fedcip("trace", final_copy(root / "q1", "bob"), "--federation", away, expect=2)
    assert "not whole" in fedcip("backup", "--federation", away, "--out", tmp_path / "part", expect=2)
    assert trace(tmp_path / "part", leak).accused == ("erin",), "what is at hand is copied all the same"
    assert api.trace(leak, federation=[root / "q1", away]).accused == ("erin",)


def test_one_name_in_unrelated_federations_is_not_one_member(federation, tmp_path):
    other = trained(tmp_path / "other", federation=EVERYONE)
    name = next(name for name in history(other).members if received(federation, name))
    report = api.trace(
        received(other, name)[-1], received(federation, name)[-1], federation=[other, federation]
    )
    assert report.verdict == "conflict" and [leak.recipient for leak in report.leaks] == [name, name]


def test_a_backup_holds_the_whole_family(family, tmp_path, fedcip):
    root = shutil.copytree(family.root, tmp_path / "live")
    for link in root.glob("*/owner/relatives/*.json"):
        link.write_text(link.read_text().replace(str(family.root), str(root)))
    for _ in range(2):
        assert "holds all" in fedcip("backup", "--federation", root / "q2", "--out", tmp_path / "safe")
    assert "something else" in fedcip("backup", "--federation", root / "q1", "--out", root, expect=2)
    shutil.rmtree(root / "q1" / "server" / "checkpoints")
    assert "not whole" in fedcip("backup", "--federation", root / "q1", "--out", tmp_path / "part", expect=2)
    shutil.rmtree(root)
    for folder, name in ((family.old, "bob"), (family.new, "erin")):
        assert trace(tmp_path / "safe", final_copy(folder, name)).accused == (name,)
    assert (
        trace(tmp_path / "safe", models.saved(tmp_path / "stranger", mlp((1, 8, 8), 10))).verdict
        == "no-evidence"
    )
    fedcip("export", "--federation", tmp_path / "safe", "--out", tmp_path / "model")


def test_one_service_covers_both_and_an_arbiter_confirms_its_bundle(family, tmp_path, fedcip):
    leaks = [
        shutil.copy(final_copy(*each), tmp_path / each[1])
        for each in ((family.old, "bob"), (family.new, "erin"))
    ]
    with in_thread(family.old, tmp_path / "store") as tracer:
        case = tracer.open_case()
        assert tracer.add(case, *leaks)["report"]["accused"] == ["bob", "erin"]
        commitments = {each["name"]: each["commitment"] for each in ok(tracer.get("/api/ledgers"))}
        assert all(name in tracer.get(page).text for name in commitments for page in ("/ledger", "/cases/1"))
        (bundle := tmp_path / "bundle.zip").write_bytes(tracer.get(f"/api/cases/{case}/bundle").content)
    with in_thread([family.new, family.old], tmp_path / "store") as tracer:
        assert tracer.case(case)["report"]["accused"] == ["bob", "erin"]
    fedcip("tracer", "disclose", bundle, "--federation", family.new, "--out", tmp_path / "secrets")
    verify = (
        "tracer",
        "verify",
        bundle,
        *leaks,
        "--disclosure",
        tmp_path / "secrets",
        "--json",
        "--commitment",
    )
    assert json.loads(fedcip(*verify, commitments["q2"]))["confirmed"]
    assert "Give its commitment too" in fedcip(*verify, commitments["q1"], expect=2)


def test_what_cannot_succeed_is_refused_by_name(family, tmp_path):
    for tables, cause in [
        ({"task": TINY}, "must have the tensors"),
        ({"task": {"labels": list("9876543210")}}, "those of the predecessor"),
        ({"task": {"model": "tests.support.models:frozen_mlp"}}, "without the fingerprint"),
    ]:
        with pytest.raises(InputError, match=cause):
            make(tmp_path / "new", after=family.old, **tables)
    with pytest.raises(InputError, match="no final model yet"):
        make(tmp_path / "new", after=make(tmp_path / "open"))
    with pytest.raises(InputError, match="did not start from"):
        make(tmp_path / "open", after=family.old)
    assert not (tmp_path / "new").exists()


def started_from(path, tmp_path, monkeypatch, factory="loaded"):
    monkeypatch.setenv("FIRST_MODEL", str(path))
    return make(tmp_path / "new", task={"model": f"tests.support.models:{factory}"}, federation=EVERYONE)


@pytest.mark.parametrize("edit", ["none", "half precision", "tuned", "training delivery"])
def test_a_members_copy_is_refused_as_a_first_model(family, tmp_path, monkeypatch, edit):
    path = (
        received(family.old, "alice")[-1] if edit == "training delivery" else final_copy(family.old, "alice")
    )
    state = safetensors.torch.load_file(path)
    if edit == "half precision":
        state = {name: value.bfloat16() for name, value in state.items()}
    elif edit == "tuned":
        state = {name: value + 0.3 * value.std() * torch.randn_like(value) for name, value in state.items()}
    safetensors.torch.save_file(state, tmp_path / "start")
    with pytest.raises(InputError, match=r"member's final copy.*--after OLD"):
        started_from(tmp_path / "start", tmp_path, monkeypatch)


def test_the_owners_export_is_a_sound_first_model(family, tmp_path, monkeypatch, fedcip):
    fedcip("export", "--federation", family.old, "--out", tmp_path / "start")
    run(new := started_from(tmp_path / "start", tmp_path, monkeypatch))
    assert not trace(family.old, final_copy(new, "client-00")).leaks[0].sources


@pytest.mark.parametrize("seed", range(20))
def test_other_weights_are_not_taken_for_a_copy(seed):
    rng = np.random.default_rng(seed)
    normal = rng.normal(0, 10 ** rng.uniform(-4, 1), (int(rng.integers(4, 300)), 64)).astype(np.float32)
    step = 2.0 ** np.ceil(np.log2(np.abs(normal).max()))
    state = {
        "normal": normal,
        "half": normal.astype(np.float16).astype(np.float32),
        "int8": np.float32(np.rint(normal / step * 128) * step / 128),
        "uniform": (torch.rand(normal.shape) * 2.0 ** (seed - 10)).numpy(),
        "zeros": np.zeros_like(normal),
        "identity": np.eye(64, dtype=np.float32),
    }
    assert not copied_tensors(state | {f"clone-{number}": normal for number in range(50)})
