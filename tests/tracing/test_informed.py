"""A leaker who knows the public model that training started from, and how fingerprints are made."""

import numpy as np
import pytest
import safetensors.numpy

from fedcip.attacks import edits, informed
from fedcip.attacks.attacker import Attacker
from fedcip.attacks.run import stage_attacks
from fedcip.provisioning import stored_config
from fedcip_common.watermark.fingerprints import rms
from fedcip_tracer.adapters import left_by_unmixing
from fedcip_tracer.evidence import open_evidence
from fedcip_tracer.examiner import Examiner
from fedcip_tracer.realign.mixing import Unmixer
from fedcip_tracer.realign.scales import Target
from harness.federations import final_copy, owner, trained
from harness.leaks import in_memory

EVERYONE = {"clients": 4, "fraction": 1, "rounds": 4}
LEAKER = "client-02"


@pytest.fixture(scope="module")
def fine_tuned(tmp_path_factory):
    return trained(
        tmp_path_factory.mktemp("fine-tuned"),
        task={"model": "tests.support.models:pretrained"},
        federation=EVERYONE,
        training={"learning-rate": 0.02},
    )


def attacked(folder, *only, **options):
    return {
        each.attack: each for each in stage_attacks(folder, leaker=LEAKER, only=only, epochs=1, **options)
    }


def test_no_edit_of_the_change_from_a_public_model_removes_the_fingerprint(fine_tuned):
    outcomes = attacked(fine_tuned, "restore-noisy", "zero", "change", "interpolate", "informed", "trained")
    assert outcomes.pop("trained-alone").verdict == "no-evidence"
    assert {name: each.accused for name, each in outcomes.items()} == dict.fromkeys(outcomes, (LEAKER,))
    assert len(outcomes) == 14


@pytest.mark.parametrize("source", ["delivery", "average"])
def test_a_leaker_who_uses_only_training_deliveries_is_the_sole_suspect(fine_tuned, source):
    outcomes = attacked(
        fine_tuned, "none", "change-rank", "change-denoise", "restore-largest-50", source=source
    )
    found = {name: (each.verdict, each.candidates) for name, each in outcomes.items()}
    assert found == dict.fromkeys(outcomes, ("sole-suspect", (LEAKER,)))


def test_training_does_not_hide_a_cut_rank(tmp_path):
    folder = trained(tmp_path, task={"model": "cnn-bn"}, federation=EVERYONE, training={"epochs": 3})
    evidence = open_evidence(folder)
    attacker = Attacker(owner(folder), evidence, stored_config(folder / "owner"), LEAKER, 0)
    final, deliveries = attacker.final_copy(LEAKER), attacker.deliveries()
    for kind, model in (("final", final), ("training", deliveries[-1])):
        cut = model | edits.cut_rank({name: model[name] for name in attacker.base}, 4)
        measured = Examiner(evidence).examine(in_memory(attacker.fine_tune(cut, "adam", 3)))
        scores = dict(getattr(measured, kind).z)
        assert scores.pop(LEAKER) > 10 and max(scores.values()) < 5, kind

    mean = edits.average(deliveries)
    cut = mean | edits.cut_rank({name: mean[name] for name in attacker.base}, 12)
    scores = dict(Examiner(evidence).examine(in_memory(attacker.fine_tune(cut, "adam", 1))).training.z)
    assert scores.pop(LEAKER) > 10 and max(scores.values()) < 5


@pytest.mark.parametrize("noise", [0, 0.001, 1])
def test_layers_that_are_put_back_or_trained_anew_do_not_dilute_the_rest(fine_tuned, noise):
    evidence, rng = open_evidence(fine_tuned), np.random.default_rng(0)
    copy, examiner = safetensors.numpy.load_file(final_copy(fine_tuned, LEAKER)), Examiner(evidence)
    others = edits.add_noise({name: evidence.initial[name] for name in ("1.weight", "3.weight")}, noise, rng)
    score = examiner.examine(in_memory(informed.replace_largest(copy, others, 1))).final.z[LEAKER]
    assert score > 0.85 * np.sqrt(copy["5.weight"].size)


@pytest.mark.parametrize(("model", "rate"), [("bert", 0.0005), ("with_lora", 0.01)])
def test_a_transformer_is_named_whatever_is_rotated_shuffled_or_merged(tmp_path, model, rate):
    folder = trained(
        tmp_path,
        task={"model": f"tests.support.berts:{model}", "loaders": "tests.support.berts:loaders"},
        federation=EVERYONE | {"clients": 3},
        training={"optimizer": "adam", "learning-rate": rate},
    )
    outcomes = attacked(folder, "none", "rotate", "shuffle", "drop-heads", *["merge"] * (model != "bert"))
    assert {name: each.accused for name, each in outcomes.items()} == dict.fromkeys(outcomes, (LEAKER,))
    plain = outcomes["none"]
    for name in outcomes.keys() - {"drop-heads", "rotate-shuffle-tuned", "merge-quantise-8"}:
        assert outcomes[name].accuracy == pytest.approx(plain.accuracy, abs=0.004), name
        assert outcomes[name].leaker_score > (0.85 if model == "bert" else 0.5) * plain.leaker_score, name


@pytest.mark.parametrize("head", [1, 8, 32])
def test_a_checkpoint_loses_what_undoing_rotated_heads_took_from_the_suspect(head):
    rng = np.random.default_rng(head)
    ours, change = (size * rng.standard_normal((64, 64), np.float32) for size in (1, 0.002))
    theirs = ours + change
    if head > 1:
        rotations = np.linalg.qr(rng.standard_normal((64 // head, head, head), np.float32))[0]
        rotated = (rotations @ theirs.reshape(-1, head, 64)).reshape(64, 64, 1)
        target = Target(ours[..., None], np.ones((64, 64, 1), bool), (False, False))
        theirs = Unmixer(target, 0).unmixed(rotated)[..., 0]
    assert rms(left_by_unmixing(ours, theirs)(change) - (theirs - ours)) < 0.02 * rms(change)
