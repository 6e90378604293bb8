"""Large matrices travel in lanes of 20 bits, on a grid that follows their own scale."""

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

from fedcip.provisioning.layout import describe, narrowed
from fedcip.testing import run
from fedcip_client import training
from fedcip_common.kit.progress import read_metrics
from fedcip_common.watermark.fingerprints import rms
from fedcip_common.watermark.stamp import copied_tensors
from harness.federations import final_copy, history, make, owner, received, trace


def wide_mlp():
    return nn.Sequential(
        nn.Flatten(), nn.Linear(64, 640), nn.ReLU(), nn.Linear(640, 960), nn.ReLU(), nn.Linear(960, 10)
    )


TASK = {"model": f"{__name__}:wide_mlp"}


def test_a_narrow_model_learns_is_traced_and_takes_few_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr("fedcip_server.aggregation.MOST_WAITING", 2)
    run(folder := make(tmp_path, task=TASK, training={"epochs": 3}))
    layout, (*_, last, final) = owner(folder).terms.layout, read_metrics(folder / "server")
    assert all(tensor.narrow for tensor in layout.carriers) and final.accuracy > 0.8
    assert last.bytes_up / len(last.cohort) / layout.values < 3.1
    assert trace(folder, final_copy(folder, "client-02")).accused == ("client-02",)
    delivery = received(folder, name := last.cohort[0])[-1]
    assert trace(folder, delivery).candidates == (name,)
    assert "3.weight" in copied_tensors(safetensors.numpy.load_file(delivery))


def test_weights_that_outgrow_a_narrow_lane_are_held_at_its_limit_and_the_run_goes_on(tmp_path, monkeypatch):
    def grow(model, *_):
        model[3].weight.data[:2, :50] += torch.tensor([[50], [-50]])

    monkeypatch.setattr(training, "train", grow)
    run(folder := make(tmp_path, task=TASK))
    assert [each.faults for each in history(folder).rounds] == [{}] * 4
    (limit,) = (each.limit for each in owner(folder).terms.layout.carriers if each.name == "3.weight")
    weights = safetensors.numpy.load_file(final_copy(folder, "client-01"))["3.weight"][:2, :50]
    assert np.median(weights, 1) == pytest.approx([limit, -limit], rel=0.02)
    assert any("held there" in path.read_text() for path in folder.glob("clients/*/client.log"))


@pytest.mark.parametrize("has_base", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_a_narrow_tensor_has_room_and_precision_and_any_other_keeps_its_step(seed, has_base):
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(400, 400, bias=False) for _ in range(8)))
    for layer, scale in zip(model, [0, 1e-5, 0.02, 0.02, *10 ** (-3 * torch.rand(4))], strict=True):
        layer.weight.data.normal_().mul_(scale)
    model[2].weight.data[0, 0] = 20
    before, state = describe(model), model.state_dict()
    after = narrowed(before, state, lambda _: has_base)
    assert [each.narrow for each in after.tensors[:4]] == [False, False, False, True]
    for old, new in zip(before.tensors, after.tensors, strict=True):
        size = rms(state[new.name])
        assert new == old or (512 * new.step <= size <= new.limit / (23 if has_base else 181))
    weights = {name: each.numpy() for name, each in state.items()}
    for name, each in after.from_steps(after.to_steps(weights)).items():
        assert np.abs(each - weights[name]).max() <= max(rms(weights[name]) / 1024, 2**-16)
