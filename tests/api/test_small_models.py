"""Models that can afford little or no watermark, and `compare`, which shows what one costs."""

import json

import pytest
import safetensors.torch
import torch

import fedcip as api
from fedcip.testing import run
from fedcip_common.kit.checkpoints import checkpoint_path
from fedcip_common.kit.handover import hand_over
from fedcip_tracer.evidence import open_evidence
from harness.federations import owner
from tests.support import models

QUICK = {"clients": 4, "fraction": 1, "rounds": 3, "learning_rate": 0.1, "device": "cpu"}


def trained(folder, model, **settings):
    run(federation := api.init(folder, model=model, **QUICK | settings))
    assert not any(each.faults for each in federation.metrics)
    return federation


def test_logistic_regression_trains_with_no_marks_and_its_copies_are_named(tmp_path, fedcip, monkeypatch):
    summary = api.check(model=models.logistic, **QUICK)
    assert "No marks" in summary and "a score of about 25" in summary
    federation = trained(tmp_path, models.logistic)
    assert federation.metrics[-1].accuracy > 0.85 and federation.metrics[-1].wmdacc is None
    report = api.trace(federation.final_copy("client-01"), federation=federation)
    assert report.accused == ("client-01",) and report.leaks[0].final_scores["client-01"] > 20
    fedcip("export", "--federation", tmp_path, "--out", tmp_path / "own")
    printed = fedcip(
        "trace", tmp_path / "own", "--federation", tmp_path, "--report", tmp_path / "report.html"
    )
    assert "it is the owner's copy" in printed
    monkeypatch.setenv("FIRST_MODEL", str(federation.final_copy("client-01")))
    with pytest.raises(api.InputError, match="starts from a member's final copy"):
        api.check(model=models.loaded_logistic)


def test_a_model_too_small_to_trace_trains_and_no_audit_clears_a_copy_of_it(tmp_path):
    assert "can be encrypted, but not traced" in api.check(model=models.five_weights, **QUICK)
    federation = trained(tmp_path, models.five_weights)
    assert federation.metrics[-1].accuracy > federation.metrics[0].accuracy
    with pytest.raises(api.InputError, match="neither marks nor fingerprints"):
        api.trace(federation.final_copy("client-01"), federation=federation)


@pytest.mark.parametrize("fingerprint", [True, False])
def test_an_export_that_drops_a_training_head_keeps_the_watermark(tmp_path, fingerprint):
    federation = trained(tmp_path, models.WithAuxiliaryHead, fingerprint=fingerprint, learning_rate=0.02)
    model = models.WithAuxiliaryHead().eval()
    model.load_state_dict(safetensors.torch.load_file(federation.final_copy("client-01")))
    torch.onnx.export(model, (torch.zeros(1, 1, 8, 8),), tmp_path / "leak.onnx", dynamo=False)
    report = api.trace(tmp_path / "leak.onnx", federation=federation)
    assert report.leaks[0].wmdacc > 0.99 and report.accused == ("client-01",) * fingerprint


def test_a_small_models_earlier_checkpoints_reach_the_owner_and_a_damaged_one_is_done_without(tmp_path):
    trained(tmp_path, models.logistic, rounds=35, epochs=1, clients=3, batch_size=600)
    assert owner(tmp_path).terms.retained == len(list(tmp_path.glob("server/checkpoints/*"))) == 32
    checkpoint_path(tmp_path / "server", 20).write_bytes(b"damaged")
    hand_over(tmp_path / "server", tmp_path / "handover.zip")
    for handover in (None, tmp_path / "handover.zip"):
        assert set(open_evidence(tmp_path, handover).earlier()) == set(range(4, 35)) - {20}


def test_without_a_watermark_compare_finds_the_run_equal_to_plaintext_fedavg():
    result = api.compare(model=models.five_weights, **QUICK)
    assert result.protected == result.owners_copy == pytest.approx(result.plaintext, abs=0.006)


def test_compare_uses_a_finished_run_and_shows_what_federating_gains(tmp_path, fedcip):
    settings = tmp_path / "settings.toml"
    settings.write_text(
        '[task]\npartition = "labels"\n[federation]\nclients = 5\nfraction = 1\nrounds = 8\n'
        "[training]\nlearning-rate = 0.1"
    )
    assert "client-00 alone" in fedcip("compare", settings, "--out", tmp_path / "run")
    printed = fedcip("compare", settings, "--out", tmp_path / "run", "--member", "client-03", "--json")
    result = json.loads(printed[: printed.index("}") + 1])
    assert "under protection" not in printed and result["member"] == "client-03"
    assert result["protected"] > result["alone"] + 0.1
    assert "nobody is no member" in fedcip("compare", settings, "--member", "nobody", expect=2)
