"""All state that training changes is averaged or refused by name, and a check that passes means a run."""

import numpy as np
import pytest
import safetensors.torch

import fedcip
from fedcip.testing import run
from harness.federations import history, received, trace
from tests.data import odd

SHORT = {"clients": 3, "rounds": 2, "epochs": 1, "learning_rate": 0.05, "batch_size": 16, "device": "cpu"}


def trained(folder, **settings):
    run(federation := fedcip.init(folder / "run", **SHORT | settings))
    assert not any(each.faults for each in federation.metrics)
    return federation


def test_a_moving_average_is_averaged_and_carries_the_fingerprint(tmp_path):
    assert "without a gradient: teacher.1.weight" in fedcip.check(model=odd.Teacher)
    federation = trained(tmp_path, model=odd.Teacher, clients=6, rounds=6, keep_received=True)
    assert federation.metrics[-1].accuracy > 0.85
    state = safetensors.torch.load_file(federation.final_copy("client-02"))
    safetensors.torch.save_file(
        {name: each for name, each in state.items() if "teacher" in name}, leak := tmp_path / "leak"
    )
    assert trace(federation.folder, leak).accused == ("client-02",)
    for name in history(federation.folder).rounds[-1].uploads:
        assert trace(federation.folder, received(federation.folder, name)[-1]).candidates == (name,)


def test_what_a_loop_writes_is_averaged_or_else_noticed(tmp_path):
    own = {"model": odd.counting, "loaders": odd.long, "train": odd.count_at_the_end, "rounds": 3}
    with pytest.raises(fedcip.RunStoppedError, match="bad-setup"):
        trained(tmp_path / "unlisted", **own)
    assert "changed centre" in (tmp_path / "unlisted/run/clients/client-00/client.log").read_text()
    model = fedcip.load_model(trained(tmp_path, **own, averaged=["cent*"]).kit("client-01"))
    assert (model.epochs, model.is_warm, model.centre[0]) == (3, True, pytest.approx(2))


@pytest.mark.parametrize(
    "settings",
    [
        {"model": odd.Money},
        {"model": odd.Bag, "rounds": 8},
        {"model": odd.Cached, "evaluate": odd.in_inference_mode},
        {"model": odd.one_logit, "loaders": odd.odd_and_even},
    ],
    ids=lambda settings: settings["model"].__name__,
)
def test_it_trains(tmp_path, settings):
    assert trained(tmp_path, **settings).metrics[-1].accuracy > 0.7


def test_a_calibrated_observer_follows_the_data(tmp_path):
    assert fedcip.load_model(trained(tmp_path, model=odd.calibrated).kit("client-00")).first.max_val > 0.4


def test_samples_are_counted_as_the_loader_draws_them(tmp_path):
    federation = trained(tmp_path, model=odd.Net, loaders=odd.uneven, rounds=1)
    assert [each.samples for _, each in sorted(history(federation.folder).joined.items())] == [40, 80, 160]


def test_a_language_model_trains_on_its_own_loss_and_comes_back_as_a_folder(tmp_path, fedcip):
    from transformers import AutoModelForCausalLM

    federation = trained(
        tmp_path, model=odd.language_model, loaders=odd.sequences, optimizer="adam", learning_rate=0.01
    )
    first, *_, last = (each.evaluation for each in federation.metrics)
    assert last.keys() == {"loss"} and last["loss"] < first["loss"] / 2
    fedcip("save-pretrained", federation.kit("client-02"), "--out", tmp_path / "folder")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "folder").config.n_embd == 32
    assert trace(federation.folder, tmp_path / "folder").accused == ("client-02",)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": odd.ExtraState}, "_extra_state is a dict"),
        ({"model": odd.lazy}, "first.weight is lazy"),
        ({"model": odd.sparse}, "adjacency is sparse"),
        ({"model": odd.fourier}, "mix is complex"),
        ({"model": odd.observed}, "first.min_val, which starts out empty or infinite"),
        ({"model": odd.lopsided}, "first.running_var runs from"),
        ({"model": odd.one_logit}, "one output, for labels other than 0 and 1"),
        ({"model": odd.failing}, r"KeyError: 'weights' \(odd.py, line"),
        ({"model": odd.normed, "loaders": odd.last_batch_of_one}, "last batch of client-02 has one sample"),
        ({"model": odd.Net, "loaders": odd.no_whole_batch}, "no whole batch"),
        ({"learning_rate": 1e9}, "lower training.learning-rate"),
        ({"metrics": ["f1"]}, "nothing gives 'f1'"),
        ({"averaged": ["nothing"]}, "matches no tensor"),
        ({"data_dir": "images"}, "nothing reads it"),
        ({"dataset": "~data/x.csv"}, "there is nothing at"),
        ({"encoding": "klingon"}, "no encoding"),
    ],
)
def test_it_is_refused_by_name(settings, message):
    with pytest.raises(fedcip.InputError, match=message):
        fedcip.check(**SHORT | settings)


def test_whole_numbers_suit_a_built_in_model(tmp_path):
    x, y = np.arange(120).reshape(40, 3) % 5, np.arange(40) % 2 + 1
    np.savez(tmp_path / "a.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    assert "2 classes, with their training samples: 1 (20) and 2 (20)" in fedcip.check(
        dataset=tmp_path / "a.npz"
    )
