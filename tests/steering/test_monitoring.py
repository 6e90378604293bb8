"""Metrics, the best model, early stopping and collapses."""

import json
import shutil

import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

import fedcip
from fedcip.attacks.edits import average
from fedcip.owner.decisions import finish
from fedcip.testing import run
from fedcip_common.kit.handover import hand_over
from fedcip_common.kit.progress import read_status
from fedcip_server.metrics import Reported, guarded_mean
from fedcip_tracer.candidates import Lineage
from fedcip_tracer.evidence import open_evidence
from harness.federations import final_copy, history, received, run_until, trace
from tests.steering import own
from tests.support.tampering import opened

NAN = float("nan")


@pytest.fixture
def two_kept(monkeypatch):
    """As for a large model."""
    monkeypatch.setattr("fedcip_common.kit.terms.MOST_RETAINED", 2)


def test_only_declared_metrics_leave_a_member_and_none_keeps_it_from_training(make):
    own.script["else"] = {"rmse": 1234.5, "auc": 0.5, "private": 1}
    folder = make(
        train=own.watching, evaluate=own.scripted, metrics=["rmse", "auc"], train_metrics=["loss", "steps"]
    )
    own.script |= {
        1: lambda name: {"rmse": 1234.5, "auc": NAN if name == "client-00" else 0.75},
        2: lambda name: 1 / 0,
        None: {"auc": None},
    }
    headers = []

    def watch(name, request, respond):
        headers.append(opened(folder, reply := respond(request))[0].model_dump_json())
        return reply

    run(folder, watch)
    metrics = fedcip.Run(folder).metrics
    assert [each.evaluation for each in metrics] == [
        {"rmse": 1234.5, "auc": 0.75},
        {},
        {"rmse": 1234.5, "auc": 0.5},
        {},
    ]
    assert metrics[0].training == {"loss": 2.5, "steps": 15} and not any(each.faults for each in metrics)
    assert not any("private" in each or "secret" in each for each in headers) and history(folder).is_complete
    kit = folder / "clients" / "client-00"
    assert "ZeroDivisionError" in (kit / "client.log").read_text()
    assert json.loads((kit / "metrics.jsonl").read_text().splitlines()[2])["evaluation"]["private"] == 1


@given(
    st.lists(st.tuples(st.floats(0.5, 1), st.integers(50, 100)), min_size=2, max_size=9),
    st.floats(-1e99, 1e99),
    st.integers(1, 10**12),
)
def test_one_member_cannot_set_the_mean(honest, value, samples):
    reports = [Reported(*each) for each in honest]
    assert -0.3 < guarded_mean([*reports, Reported(value, samples)]) < 1.8
    assert guarded_mean([*reports, Reported(0, samples)]) >= 0.25


def test_early_stopping_ends_on_the_best_model_and_later_deliveries_still_trace(make, two_kept, tmp_path):
    own.script |= {number: {"loss": 1 + abs(number - 4) / 100} for number in range(1, 30)} | {
        "else": {"loss": 1}
    }
    run(folder := make(clients=6, rounds=30, evaluate=own.scripted, monitor="loss", patience=4))
    past = history(folder)
    assert (past.done, past.final.number) == (8, 3) and read_status(folder / "server").state == "finished"
    assert [path.stem for path in sorted(folder.glob("server/checkpoints/*"))] == [
        "000003",
        "000007",
        "000008",
    ]
    hand_over(folder / "server", handover := tmp_path / "handover.zip")
    for name in past.members:
        assert fedcip.trace(final_copy(folder, name), federation=folder, handover=handover).accused == (name,)
        for path in received(folder, name)[-3:]:
            report = trace(folder, path)
            assert (report.verdict, report.candidates) == ("sole-suspect", (name,))
    leaker = min(past.rounds[3].uploads)
    both = final_copy(folder, leaker), folder / "clients" / leaker / "received" / "round-0004.safetensors"
    safetensors.numpy.save_file(average([*map(safetensors.numpy.load_file, both)]), mix := tmp_path / "mix")
    assert trace(folder, mix).accused == (leaker,)


def test_a_run_that_improves_to_the_last_ends_on_its_newest_model(make):
    run(folder := make(monitor="loss", rounds=4))
    assert history(folder).final.number == 4


def test_a_run_whose_monitor_is_never_reported_does_not_say_finished(make):
    own.script["else"] = {"auc": NAN}
    with pytest.raises(fedcip.RunStoppedError, match="best auc, which no member has reported"):
        run(folder := make(evaluate=own.scripted, monitor="auc"))
    fedcip.finish(folder)
    run(folder)
    assert history(folder).is_complete


@pytest.mark.parametrize(
    ("rounds", "paused_after"), [(20, 7), (6, 6), (5, 5)], ids=["early", "late", "in the last"]
)
def test_a_collapse_pauses_the_run_and_the_good_model_is_kept(make, two_kept, rounds, paused_after):
    folder = make(rounds=rounds, train=own.ruinous, train_config={"ruin": 5})
    for _ in range(2):
        with pytest.raises(fedcip.RunStoppedError, match=r"collapsed, from accuracy [89]\d.*best model"):
            run(folder)
    assert history(folder).done == paused_after and read_status(folder / "server").state == "stopped"
    fedcip.finish(folder)
    run(folder)
    assert (
        fedcip.Run(folder).metrics[-1].accuracy > 0.8 and read_status(folder / "server").state == "finished"
    )
    assert trace(folder, final_copy(folder, "client-01")).accused == ("client-01",)


def test_the_noise_of_a_few_test_samples_is_no_collapse(make):
    own.script |= {1: {"rmse": 62}, 2: {"rmse": 47}, "else": {"rmse": 67}}
    run(folder := make(rounds=5, evaluate=own.scripted, loaders=own.five_to_test))
    assert history(folder).is_complete


def test_the_owner_may_go_on_after_a_collapse_and_is_asked_once(make):
    with pytest.raises(fedcip.RunStoppedError, match="collapsed"):
        run(folder := make(rounds=8, train=own.ruinous, train_config={"ruin": 4}))
    fedcip.proceed(folder)
    run(folder)
    assert history(folder).final.number == 8


def test_finishing_on_a_chosen_round_excludes_nobody_under_a_stale_ledger(make, fedcip, tmp_path):
    run_until(folder := make(clients=6, rounds=9, cycle_rounds=1), 7)
    stale = shutil.copytree(folder / "server", tmp_path / "stale")
    assert "rounds 1, 2, 3, 4, 5, 6." in fedcip("finish", "--federation", folder, "--round", 8, expect=2)
    fedcip("finish", "--federation", folder, "--round", 2)
    run(folder)
    assert history(folder).final.number == 2
    evidence = open_evidence(folder, stale)
    lineage = Lineage(evidence.ledger.history, evidence.schedule, ordered=evidence.ordered)
    assert (
        lineage.candidates([(name, marks[-1]) for name, marks in history(folder).final.marks.items()])
        == lineage.everyone
    )


def test_an_order_for_a_model_that_is_gone_stops_the_run(make, two_kept, tmp_path):
    run_until(folder := make(rounds=9), 3)
    stale = shutil.copytree(folder / "server", tmp_path / "stale")
    run_until(folder, 6)
    shutil.copytree(finish(folder, stale, 1).parent, folder / "server" / "orders")
    with pytest.raises(fedcip.RunStoppedError, match="round 1 is no longer kept"):
        run(folder)


def test_status_and_the_page_show_the_run(make, fedcip, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    folder = make(clients=["<b>north", "south", "east", "west"], fraction=1.0)
    run(folder, offline={"west"})
    with (folder / "server" / "metrics.jsonl").open("a") as file:
        file.write("\n  \nnonsense\n")
    page, board = tmp_path / "run.html", tmp_path / "board"
    status = json.loads(fedcip("status", folder, "--json", "--report", page, "--tensorboard", board))
    assert status["state"] == "stopped" and status["metrics"].keys() == {"accuracy", "loss"}
    assert "<b>" not in page.read_text() and page.read_text().count("<polyline") == 5
    points = EventAccumulator(str(board)).Reload().Scalars("evaluation/accuracy")
    assert [each.step for each in points] == [0, 1, 2, 3] and points[-1].value == pytest.approx(
        status["accuracy"]
    )
