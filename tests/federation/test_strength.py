"""Fingerprints follow what training has changed, within what the model can afford."""

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

import fedcip
from fedcip.provisioning.layout import describe
from fedcip.testing import run
from fedcip_client.sensitivity import Call, sensitivities
from fedcip_client.strength import BUDGET, SHARE_OF_CHANGE, base_samples, choose_levels
from fedcip_client.weights import matrices_of
from fedcip_common.watermark.fingerprints import level_of, rms, strength_of
from fedcip_tracer.evidence import open_evidence
from harness.federations import history, make, owner, received, trained
from tests.support import models
from tests.support.tampering import opened, resigned, when

PRETRAINED = {"model": "tests.support.models:pretrained"}


def test_the_measured_sensitivity_is_what_noise_does_to_the_outputs():
    model, x = models.pretrained(), torch.rand(64, 64)
    measured = [sensitivities(model, [Call((x,), {})]) for _ in range(30)]
    with torch.no_grad():
        plain = model(x)
        for name, values in matrices_of(model).items():
            noisy = (
                torch.func.functional_call(model, {name: values + 1e-3 * torch.randn_like(values)}, x)
                for _ in range(100)
            )
            added = np.mean([(each - plain).square().mean() for each in noisy]) / plain.var(0).mean() / 1e-6
            assert np.mean([each[name] for each in measured]) == pytest.approx(added, rel=0.25)


def test_a_model_whose_outputs_cannot_be_measured_still_gets_a_fingerprint():
    model = nn.Linear(64, 10)
    assert sensitivities(model, [Call((torch.ones(8, 64),), {})]) is sensitivities(model, []) is None
    (level,) = choose_levels(describe(model), model.state_dict(), {}, None)
    assert 0.1 < strength_of(level) / rms(model.weight.detach()) < 0.4


@pytest.mark.parametrize("seed", range(10))
def test_strengths_follow_the_change_until_the_budget_is_spent(seed):
    rng, model = np.random.default_rng(seed), models.pretrained()
    layout, bases, state = describe(model), base_samples(model), model.state_dict()
    changes = {each.name: 10 ** rng.uniform(-3, -1) for each in layout.carriers}
    measured = {name: 10 ** rng.uniform(-1, 3) for name in changes}
    for name, size in changes.items():
        state[name] += size * torch.randn_like(state[name])
    strengths = dict(
        zip(changes, map(strength_of, choose_levels(layout, state, bases, measured)), strict=True)
    )
    spent = sum(measured[name] * strength**2 for name, strength in strengths.items())
    shares = [strengths[name] / size / SHARE_OF_CHANGE for name, size in changes.items()]
    assert spent < 1.2 * BUDGET and max(shares) < 1.15
    assert min(shares) > 0.85 or spent > 0.8 * BUDGET


def test_marks_that_would_disturb_a_pretrained_model_are_left_out_though_its_head_knows_nothing():
    settings = {"clients": 20, "device": "cpu"}
    assert "No marks" in fedcip.check(model=models.pretrained, **settings)
    assert "Marks: 64 bits" in fedcip.check(model=models.pretrained, bits=64, **settings)
    assert "Marks: " in fedcip.check(model="mlp", **settings)


def test_a_successors_first_deliveries_are_fingerprinted_by_what_its_predecessor_learnt(tmp_path):
    first = trained(tmp_path / "first", task=PRETRAINED)
    second = trained(tmp_path / "second", after=first, task=PRETRAINED, federation={"rounds": 1})
    floor = [level_of(each, 0) for each in owner(first).terms.layout.carriers]
    assert list(history(first).checkpoints[0].levels) == floor
    sent = safetensors.numpy.load_file(received(second, history(second).deliveries[0].client)[0])
    old = open_evidence(first)
    for name in ("1.weight", "3.weight", "5.weight"):
        change = np.median(np.abs(old.owners_copy[name] - old.initial[name]))
        assert rms(sent[name] - old.owners_copy[name]) > 0.03 * change


def test_a_whole_cohort_cannot_vote_the_fingerprint_away_in_the_last_round(tmp_path):
    folder = make(tmp_path)
    floor = tuple(level_of(each, 0) for each in owner(folder).terms.layout.carriers)
    run(
        folder,
        when(
            None,
            4,
            lambda request, respond: resigned(
                folder, request, *opened(folder, respond(request)), levels=floor
            ),
        ),
    )
    *_, before, last = history(folder).checkpoints
    assert len(history(folder).rounds[-1].uploads) == 3
    assert last.levels == tuple(level - 1 for level in before.levels)
