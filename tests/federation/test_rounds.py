import copy
from collections import Counter

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from fedcip.testing import round_of, run
from fedcip_client import training
from fedcip_client.marking import Region
from fedcip_client.updates import CHUNK, change_in_steps
from fedcip_client.weights import weights_of
from fedcip_common.ckks.secret import CkksKey
from fedcip_common.kit.checkpoints import load_checkpoint
from fedcip_common.kit.kits import ClientSecrets, open_kit
from fedcip_common.kit.progress import read_metrics
from fedcip_common.model.layout import REMAINDER_BITS
from fedcip_common.watermark.fingerprints import rms, strength_of
from fedcip_tracer.evidence import open_evidence
from harness.federations import final_copy, history, make, owner, received, trace, trained
from tests.support import models
from tests.support.models import TINY
from tests.support.tampering import opened, parcels_of

NEEDS_A_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def region_of(folder, name):
    kit = open_kit(ClientSecrets, folder / "clients" / name)
    return Region(kit.terms, np.array(kit.secrets.positions), kit.secrets.mark_key)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_A_GPU)])
@pytest.mark.parametrize("model", ["mlp", "cnn-bn"])
def test_the_decrypted_sum_is_a_fixed_point_fedavg_bit_for_bit(tmp_path, monkeypatch, model, device):
    """The reference comes from each client's trained weights, and only marked positions from uploads."""
    folder = make(
        tmp_path,
        task={"model": model, "partition": "dirichlet", "concentration": 5},
        training={"device": device},
        watermark={"bits": 128},
    )
    kit, train, pairs = owner(folder), training.train, []
    layout, key = kit.terms.layout, CkksKey(kit.secrets.ckks_key)
    wide = np.concatenate([np.full(tensor.size, tensor.wide) for tensor in layout.packed])
    steps = np.concatenate([np.full(tensor.size, tensor.step) for tensor in layout.packed])
    steps[wide] /= 2**REMAINDER_BITS
    expected = np.rint(flat(safetensors.numpy.load_file(kit.folder / "initial.safetensors"), layout) / steps)

    def watched(model, *arguments):
        before = flat(weights_of(model, layout), layout)
        train(model, *arguments)
        pairs.append([flat(weights_of(model, layout), layout) - before])

    def dithered(layout, before, after, share, rng):
        dither = copy.deepcopy(rng).random(CHUNK, np.float32)
        pairs[-1].append(np.concatenate([np.resize(dither, tensor.size) for tensor in layout.packed]))
        return change_in_steps(layout, before, after, share, rng)

    def add_to_reference(name, request, respond):
        reply = respond(request)
        if number := round_of(request):
            so_far = history(folder)
            samples = {each: so_far.joined[each].samples for each in so_far.cohorts[(number + 1) // 2].drawn}
            assert max(samples.values()) <= sum(samples.values()) / 2
            share, (change, dither) = samples[name] / sum(samples.values()), pairs.pop()
            at_random = np.floor(change.astype("f4") * (share / steps).astype("f4") + dither)
            update = np.where(wide, np.trunc(share * change / steps), at_random)
            marked = region_of(folder, name).positions
            update[marked] = key.decrypt(opened(folder, reply)[1], layout.blocks)[marked]
            expected[:] += update
        return reply

    monkeypatch.setattr(training, "train", watched)
    monkeypatch.setattr("fedcip_client.member.change_in_steps", dithered)
    run(folder, add_to_reference)
    last = load_checkpoint(folder / "server", history(folder).head)
    total, remainders = np.split(key.decrypt(last, layout.blocks).astype(np.int64), [layout.values])
    total[wide] = total[wide] * 2**REMAINDER_BITS + remainders
    assert np.array_equal(total, expected)
    assert any(tensor.role == "statistic" for tensor in layout.packed) == (model == "cnn-bn")


def flat(weights, layout):
    return np.concatenate([weights[tensor.name].ravel() for tensor in layout.packed]).astype(np.float64)


def test_a_cohort_is_drawn_once_a_cycle_and_only_it_is_sent_the_model(federation):
    past = history(federation)
    assert [len(cohort.drawn) for cohort in past.cohorts.values()] == [5] * 4
    for name in past.members:
        rounds = [number for number in range(1, 9) if name in past.cohorts[(number + 1) // 2].drawn]
        assert [path.stem for path in received(federation, name)] == [f"round-{each:04}" for each in rounds]
        assert [each.round for each in past.deliveries if each.client == name] == [*rounds, None]


def test_each_delivery_and_its_checkpoint_are_on_disk_before_it_is_sent(tmp_path):
    folder, checked = make(tmp_path, task=TINY), Counter()

    def check(name, request, respond):
        if parcels_of(folder, request)[0].exists():
            past = history(folder)
            delivery = [each for each in past.deliveries if each.client == name][-1]
            assert (delivery.round, delivery.checkpoint) == (round_of(request), past.head.number)
            load_checkpoint(folder / "server", past.head)
            checked[delivery.round] += 1
        return respond(request)

    run(folder, check)
    assert checked == {1: 3, 2: 3, 3: 3, 4: 3, None: 6}


def test_the_model_learns_and_the_metrics_say_so(federation):
    metrics, values = read_metrics(federation / "server"), owner(federation).terms.layout.values
    assert [each.round for each in metrics] == [*range(1, 9), None]
    assert metrics[0].accuracy < 0.3 and metrics[-1].accuracy > 0.5
    assert all(each.wmdacc >= 0.99 for each in (metrics[1], metrics[-1]))
    assert metrics[3].bytes_up / 5 / values <= 8.5 and metrics[3].bytes_down / 5 / values <= 16.5


def test_marks_land_at_full_strength_in_a_cohort_of_fifty_unequal_clients(tmp_path):
    folder = trained(
        tmp_path,
        task={"partition": "dirichlet", "concentration": 0.1},
        federation={"clients": 50, "fraction": 1, "rounds": 2, "cycle-rounds": 1},
        watermark={"fingerprint": False},
    )
    leaks = trace(folder, received(folder, "client-07")[1], final_copy(folder, "client-07")).leaks
    assert [(leak.cycle, leak.wmdacc, len(leak.marks)) for leak in leaks] == [(2, 1, 50), (3, 1, 50)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_A_GPU)])
def test_the_published_equations_are_applied_as_they_stand(tmp_path, device):
    folder = make(tmp_path, task=TINY, watermark={"alpha": 0.05, "beta": 0.5})
    region, rng = region_of(folder, "client-00"), np.random.default_rng(0)
    layout = region.terms.layout
    before, after = (
        {each.name: rng.normal(0, 0.1, each.shape).astype("f4") for each in layout.packed} for _ in "ab"
    )
    old, new, bits = (
        layout.gather(before, region.positions),
        layout.gather(after, region.positions),
        region.bits(2),
    )
    for is_new, marked in ((True, new + 0.5 * (bits - np.sign(new))), (False, 0.05 * bits)):
        steps = torch.zeros(layout.size, dtype=torch.int32, device=device)
        region.write(steps, models.as_flat(before, device), models.as_flat(after, device), 0.25, 2, is_new)
        update = layout.gather(layout.from_steps(steps.cpu().numpy()), region.positions)
        assert update == pytest.approx(0.25 * (marked - old), abs=1e-6)
        assert steps.count_nonzero() <= bits.size


@pytest.mark.parametrize("watermark", [{"bits": 128}, {"alpha": 0.05, "beta": 0.5}])
def test_a_marked_update_is_made_on_the_models_device(tmp_path, monkeypatch, watermark):
    """A meta tensor has no values, so torch refuses to copy it to the host or to mix it with one there."""
    region = region_of(make(tmp_path, task={"model": "cnn-bn"}, watermark=watermark), "client-00")
    layout = region.terms.layout
    weights = models.as_flat({each.name: np.ones(each.shape, "f4") for each in layout.packed}, "meta")
    monkeypatch.setattr("fedcip_client.marking.rms", lambda values: 0.1)
    update = change_in_steps(layout, weights, weights, 0.25, np.random.default_rng(0))
    for is_new in (True, False):
        region.write(update, weights, weights, 0.25, 2, is_new)
    assert (update.device.type, update.shape) == ("meta", (layout.size,))


def test_mixed_precision_is_used_when_asked_for_and_the_weights_stay_float32(tmp_path):
    seen = set()
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, output: seen.add((module.training, output.dtype)) if module._parameters else None
    ):
        folder = trained(tmp_path, task=TINY, federation={"rounds": 1}, training={"precision": "mixed"})
    assert {(True, torch.bfloat16), (False, torch.float32)} <= seen
    assert {each.dtype for each in safetensors.torch.load_file(final_copy(folder, "client-00")).values()} == {
        torch.float32
    }


def test_published_marks_are_traced(tmp_path):
    folder = trained(tmp_path, watermark={"alpha": 0.05, "beta": 0.5, "fingerprint": False})
    leak = trace(folder, final_copy(folder, "client-00")).leaks[0]
    assert (leak.cycle, leak.wmdacc > 0.95) == (3, True)


def test_final_copies_differ_from_the_owners_by_a_fingerprint_on_the_carriers_alone(federation, marks_only):
    for folder in (federation, marks_only):
        evidence, copy = open_evidence(folder), safetensors.numpy.load_file(final_copy(folder, "client-03"))
        layout, plain = evidence.terms.layout, evidence.owners_copy
        levels = zip(layout.carriers, history(folder).final.levels, strict=True)
        strengths = {tensor.name: strength_of(level) for tensor, level in levels if folder is federation}
        assert [tensor.name for tensor in layout.carriers] == ["1.weight", "3.weight", "5.weight"]
        for name in plain:
            assert rms(copy[name] - plain[name]) == pytest.approx(strengths.get(name, 0), rel=0.2, abs=0)


def test_frozen_tied_and_integer_tensors_come_out_whole(tmp_path):
    folder = trained(tmp_path, task={"model": "tests.support.models:partly_frozen"})
    first, second = (safetensors.torch.load_file(final_copy(folder, f"client-0{index}")) for index in (0, 1))
    models.partly_frozen().load_state_dict(first)
    assert torch.equal(first["1.weight"], second["1.weight"]) and torch.equal(
        first["3.weight"], first["5.weight"]
    )
    assert (first["version"].tolist(), first["temperature"].item()) == ([3, 1, 4], 1.5)
    assert "1.weight" not in owner(folder).terms.layout.spans
    assert trace(folder, final_copy(folder, "client-01")).accused == ("client-01",)
