import numpy as np
import pytest
import safetensors.numpy

from fedcip.attacks.attacker import Attacker
from fedcip.attacks.run import stage_attacks
from fedcip.provisioning import stored_config
from fedcip_common.errors import InputError
from fedcip_tracer.evidence import open_evidence
from harness.federations import final_copy, owner, trained

MUST_BE_NAMED = [
    *("none", "prune-90", "quantise-4", "noise-0.5", "rank-32", "fine-tune", "shuffle", "flip", "rescale"),
    *("erase-marks", "onnx", "average", "splice"),
]


@pytest.mark.parametrize("model", ["mlp", "cnn-bn"])
def test_attacked_copies_name_their_leakers_and_nobody_else(tmp_path, model):
    folder = trained(tmp_path, task={"model": model}, training={"epochs": 3})
    outcomes = {
        each.attack: each
        for each in stage_attacks(folder, leaker="client-03", only=[*MUST_BE_NAMED, "distil"], epochs=3)
    }
    assert outcomes.pop("distil").verdict == "no-evidence"
    assert {name: set(each.accused) for name, each in outcomes.items()} == {
        name: set(each.leakers) for name, each in outcomes.items()
    }
    assert len(outcomes["average-5"].leakers) == 5 and outcomes["erase-marks"].wmdacc is None
    assert outcomes["shuffle-flip-rescale"].accuracy == pytest.approx(outcomes["none"].accuracy, abs=0.003)


def test_the_attacked_copy_is_the_one_that_the_member_got(federation):
    kit = owner(federation)
    attacker = Attacker(kit, open_evidence(federation), stored_config(kit.folder), "client-00", 0)
    real = safetensors.numpy.load_file(final_copy(federation, "client-04"))
    sent = attacker.final_copy("client-04")
    for tensor in kit.terms.layout.packed:  # The owner's copy has rounded a wide tensor to float32 already.
        rounding = 2**-24 if tensor.wide and tensor.role == "carrier" else 0
        np.testing.assert_allclose(sent[tensor.name], real[tensor.name], rtol=0, atol=rounding)


def test_an_unknown_attack_or_member_is_named(federation):
    with pytest.raises(InputError, match="no attack 'prun'"):
        next(stage_attacks(federation, only=["prun"]))
    with pytest.raises(InputError, match="nobody is no member"):
        next(stage_attacks(federation, leaker="nobody"))
