import numpy as np
import pytest
import safetensors.torch
import torch

import fedcip
from fedcip.api import Settings
from fedcip.testing import run
from fedcip_common.config.models import Config
from harness.federations import history, owner
from tests.api import own


def trained(folder, **settings):
    federation = fedcip.init(
        folder, **{"clients": 4, "fraction": 0.75, "rounds": 3, "device": "cpu"} | settings
    )
    run(folder)
    assert not any(each.faults for each in federation.metrics)
    assert fedcip.trace(federation.final_copy("client-01"), federation=federation).accused == ("client-01",)
    return federation


def test_the_api_takes_every_key_of_a_settings_file():
    keys = {name for table in Config.model_fields.values() for name in table.annotation.model_fields}
    assert keys == set(Settings.__annotations__)


def test_a_users_model_and_loaders_learn(tmp_path):
    federation = trained(tmp_path, model=own.plain, loaders=own.loaders, learning_rate=0.05)
    assert federation.metrics[-1].accuracy > 0.8
    assert sum(each.samples for each in history(tmp_path).joined.values()) == len(own.X)


def test_a_users_loops_and_optimiser_replace_ours(tmp_path):
    own.calls.clear()
    hooks = {"train": own.reconstruct, "evaluate": own.closeness, "optimizer": own.adamw}
    metrics = trained(tmp_path, model=own.autoencoder, loaders=own.unlabelled, **hooks).metrics
    assert (
        own.calls == [torch.optim.AdamW] * (2 + 3 * 3 * 2)
        and metrics[-1].accuracy > metrics[0].accuracy + 0.1
    )


def test_embeddings_norms_and_buffers_come_as_they_are(tmp_path):
    federation = trained(tmp_path, model=own.Assorted, loaders=own.dict_loaders)
    state, fresh = safetensors.torch.load_file(federation.final_copy("client-00")), own.Assorted()
    assert (
        state["frequencies"].equal(fresh.frequencies)
        and state["mask"].equal(fresh.mask)
        and state["seen"] > 100
    )
    assert [tensor.name for tensor in owner(tmp_path).terms.layout.main_carriers] == ["layers.1.weight"]


def test_a_bfloat16_model_learns_and_stays_bfloat16(tmp_path):
    federation = trained(tmp_path, model=own.in_bfloat16, learning_rate=0.1, batch_size=16)
    assert federation.metrics[-1].accuracy > 0.8
    assert safetensors.torch.load_file(federation.final_copy("client-00"))["1.weight"].dtype == torch.bfloat16


def test_only_adapters_travel_and_a_merged_copy_is_named(tmp_path):
    federation = trained(tmp_path, model=own.with_lora, bits=48)
    assert owner(tmp_path).terms.layout.values == 8 * (64 + 3 * 256) + 2570
    state = safetensors.torch.load_file(federation.final_copy("client-02"))

    def merged(change):
        layers = {f"layer{n}": state[f"{n}.base.weight"] + change(n) for n in (1, 3)}
        safetensors.torch.save_file(
            {name: values.half() for name, values in layers.items()}, tmp_path / "merged"
        )
        return fedcip.trace(tmp_path / "merged", federation=tmp_path)

    assert merged(lambda n: 2 * state[f"{n}.b.weight"] @ state[f"{n}.a.weight"]).accused == ("client-02",)
    for _ in range(20):  # Someone else's adapters on the same base.
        assert (
            merged(lambda n: 0.003 * torch.randn(256, 8) @ torch.randn_like(state[f"{n}.a.weight"])).verdict
            == "no-evidence"
        )


def test_the_check_lists_every_problem_at_once():
    with pytest.raises(fedcip.InputError) as error:
        fedcip.check(model=own.broken, evaluate=own.loss_and_accuracy, bits=48)
    for problem in (
        "One number from 0 to 1",
        "1.weight has values up to 1e+09",
        "2.bias holds NaN",
        "256 weights",
    ):
        assert problem in str(error.value)


def test_a_trained_model_that_marks_would_ruin_gets_none_unless_they_are_asked_for():
    with pytest.raises(fedcip.InputError, match=r"would shift \d+% of the model's predictions"):
        fedcip.check(model=own.fragile, bits=100)
    assert "No marks" in fedcip.check(model=own.fragile, clients=3, fraction=1)
    assert "9,472 weights, in 1.weight and 3.weight" in fedcip.check(model=own.plain)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": lambda: own.plain()}, "top level of a .py file"),
        ({"model": own.plain()}, "top level of a .py file"),
        ({"round": 3}, "nearest is federation.rounds"),
        ({"model": own.autoencoder, "loaders": own.unlabelled}, "give your own task.train"),
        ({"loaders": own.loaders}, "needs a model of your own"),
        ({"labels": ["0", "1"]}, "does not know: 2, 3"),
    ],
)
def test_a_bad_call_is_explained(settings, message):
    with pytest.raises(fedcip.InputError, match=message):
        fedcip.check(**settings)


def test_a_script_with_no_guard_is_refused(tmp_path):
    (tmp_path / "unguarded.py").write_text("import fedcip\ndef build(): ...\nfedcip.check()")
    with pytest.raises(fedcip.InputError, match="__main__"):
        fedcip.check(model="unguarded:build", import_path=[str(tmp_path)])


def test_each_client_has_its_own_table_with_one_order_of_labels_and_columns(tmp_path):
    rng, centres = np.random.default_rng(0), {"ant": 0, "bee": 1, "cat": 2}
    for name, labels in {"a": ["bee", "cat"], "b": ["ant", "cat"], "c": ["ant", "bee"]}.items():
        columns = ["x", "y", "z"] if name == "a" else ["z", "x", "y"]
        rows = [
            [*(rng.normal(3 * (column == "xyz"[centres[label]]), 0.3) for column in columns), label]
            for label in rng.choice(labels, 200)
        ]
        (tmp_path / f"{name}.csv").write_text(
            "\n".join(",".join(map(str, row)) for row in [[*columns, "label"], *rows])
        )
    federation = fedcip.init(
        tmp_path / "run",
        model=own.for_a_table,
        dataset=tmp_path / "{client}.csv",
        clients=["a", "b", "c"],
        fraction=1,
        rounds=6,
        batch_size=16,
        bits=48,
        device="cpu",
    )
    run(federation.folder)
    model = own.for_a_table(3)
    model.load_state_dict(safetensors.torch.load_file(federation.final_copy("b")))
    assert model(3 * torch.eye(3)).argmax(1).tolist() == [0, 1, 2]
    assert {each.samples for each in history(federation.folder).joined.values()} == {180}


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_asking_for_a_gpu_that_is_absent_is_an_error(tmp_path):
    with pytest.raises(fedcip.InputError, match="cuda was asked for"):
        fedcip.simulate(tmp_path, device="cuda", rounds=1)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("own_loaders", [False, True])
def test_a_federation_learns_on_cuda_and_its_copies_are_traced(tmp_path, own_loaders):
    task = {"model": own.plain, "loaders": own.loaders} if own_loaders else {"model": "cnn-bn"}
    federation = trained(tmp_path, **task, device="cuda", rounds=6, learning_rate=0.05, batch_size=16)
    assert federation.metrics[-1].accuracy > 0.7


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_simulated_clients_share_a_gpu(tmp_path):
    federation = fedcip.simulate(
        tmp_path, model="cnn-bn", device="cuda", rounds=8, learning_rate=0.05, batch_size=16
    )
    assert federation.metrics[-1].accuracy > 0.8
    assert fedcip.trace(federation.final_copy("client-01"), federation=federation).accused == ("client-01",)
