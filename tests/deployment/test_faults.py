"""One long run that meets every fault and change of members in turn, and must still end whole: `make e2e`."""

import shutil
import subprocess
import time
from collections import Counter

import numpy as np
import pytest
from flwr.cli.build import build_fab_from_files

from fedcip.provisioning.flower_app import app_manifest
from fedcip_client.data import load_dataset
from tests.deployment.stage import can_isolate
from tests.deployment.support import as_owner, history, stage_for, status, verdict

pytestmark = pytest.mark.e2e
needs_root = pytest.mark.skipif(not can_isolate(), reason="needs namespaces and mounts")

NEWCOMER = 'St Mary\'s "$HOME" <lab>'
VICTIM = "client-01"


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    settings = {
        "federation": {
            "clients": 4,
            "fraction": 1.0,
            "rounds": 1000,
            "cycle-rounds": 2,
            "round-timeout": 60,
        },
        "training": {"epochs": 1, "batch-size": 32},
        "simulation": {"keep-received": True},
        "deployment": {"offline-after": 20},
    }
    stage = stage_for(tmp_path_factory.mktemp("faults"), **settings)
    if stage.isolated:
        subprocess.run(
            ["mount", "-t", "tmpfs", "-o", "size=200m", "tmpfs", stage.volume("server")], check=True
        )
        stage.callback(subprocess.run, ["umount", "--lazy", stage.volume("server")])
    with stage:
        stage.up()
        await_full_round(stage)
        yield stage
        shutil.copy(stage.volume("server") / "ledger.jsonl", stage.root)


def members(stage):
    """The name of each client service's member."""
    return {service: NEWCOMER if service == "client-new" else service for service in stage.clients}


def await_full_round(stage):
    """A new round to which every member contributes. By then, the ledger must cover all that was sent."""
    done = len(history(stage).rounds)

    def has_come():
        now = history(stage)
        return any(set(each.uploads) == set(now.active) for each in now.rounds[done:])

    stage.wait_for("a round with every member", has_come)
    check_ledger(stage)


def check_ledger(stage):
    seen = {
        name: (
            {int(path.stem[6:]) for path in stage.volume(service).glob("received/round-*.safetensors")},
            stage.log(service).count(" Training.\n"),
        )
        for service, name in members(stage).items()
    }
    now = history(stage)
    assert [each.round for each in now.rounds] == list(range(1, len(now.rounds) + 1))
    assert [each.parent for each in now.checkpoints[1:]] == list(range(len(now.checkpoints) - 1))
    for name, (rounds, messages) in seen.items():
        recorded = [each.round for each in now.deliveries if each.client == name]
        assert rounds <= set(recorded) and messages <= len(recorded)


def repeated_rounds(stage):
    times = Counter((each.client, each.round) for each in history(stage).deliveries)
    return {number for (_, number), count in times.items() if count > 1}


def hold_round(stage):
    """Suspend the victim's trainer, and return it and the round that now waits for it."""
    trainer = stage.part(VICTIM, "spawn_main")

    def suspend_while_idle():
        trainer.suspend()
        return stage.log(VICTIM).endswith(" to send.\n") or trainer.resume()

    stage.wait_for("the victim to be idle", suspend_while_idle)
    stage.wait_for("the victim to be sent a model", lambda: stage.log(VICTIM).endswith(" Training.\n"))
    return trainer, len(history(stage).rounds) + 1


def check_left_out(stage, number, fault):
    stage.wait_for("the round to end", lambda: len(history(stage).rounds) >= number)
    outcome = history(stage).rounds[number - 1]
    assert outcome.faults == {VICTIM: fault} and outcome.checkpoint


def test_a_client_killed_mid_round_is_left_out_and_comes_back(stage):
    trainer, number = hold_round(stage)
    stage.processes[VICTIM].kill()
    trainer.kill()
    check_left_out(stage, number, "unreachable")
    await_full_round(stage)
    assert VICTIM in stage.restarts and number not in repeated_rounds(stage)


def test_a_crash_in_training_costs_that_client_one_round(stage):
    node = stage.processes[VICTIM]
    trainer, number = hold_round(stage)
    trainer.kill()
    check_left_out(stage, number, "unreachable")
    await_full_round(stage)
    assert stage.processes[VICTIM] is node and "died with status -9" in stage.log(VICTIM)


def test_a_straggler_is_left_out_at_the_timeout_and_stops_training(stage):
    trainer, number = hold_round(stage)
    check_left_out(stage, number, "timeout")
    await_full_round(stage)
    assert not trainer.is_running()


@needs_root
def test_a_client_that_is_cut_off_is_shown_offline_and_comes_back(stage):
    trainer, number = hold_round(stage)
    stage.set_cable(VICTIM, "down")
    trainer.resume()
    check_left_out(stage, number, "unreachable")
    stage.wait_for("the status to show it", lambda: status(stage)["offline"] == [VICTIM])
    stage.set_cable(VICTIM, "up")
    await_full_round(stage)
    assert number not in repeated_rounds(stage)


@needs_root
def test_a_short_cut_during_an_upload_costs_nothing(stage):
    trainer, number = hold_round(stage)
    stage.set_cable(VICTIM, "down")
    trainer.resume()
    time.sleep(4)
    stage.set_cable(VICTIM, "up")
    await_full_round(stage)
    assert VICTIM in history(stage).rounds[number - 1].uploads


@pytest.mark.parametrize("part", ["flwr-serverapp", "flower-superlink", "the launcher"])
def test_a_killed_server_repeats_only_the_round_in_flight(stage, part):
    before = repeated_rounds(stage)
    trainer, number = hold_round(stage)
    (stage.processes["server"] if part == "the launcher" else stage.part("server", part)).kill()
    await_full_round(stage)
    assert repeated_rounds(stage) - before == {number}
    assert history(stage).rounds[number - 1].faults == {}
    assert not trainer.is_running()


def test_a_killed_proxy_repeats_no_round(stage):
    before = repeated_rounds(stage)
    stage.processes["proxy"].kill()
    await_full_round(stage)
    await_full_round(stage)
    assert "proxy" in stage.restarts and repeated_rounds(stage) == before


@needs_root
def test_a_full_disk_pauses_the_run_and_wastes_no_round(stage):
    before, ballast = repeated_rounds(stage), stage.volume("server") / "ballast"
    trainer, number = hold_round(stage)

    def fill():  # Again and again, since the server frees its database when it fails.
        with pytest.raises(OSError, match="No space left"), ballast.open("ab", buffering=0) as file:
            while True:
                file.write(bytes(2**20))

    fill()
    trainer.resume()
    until = time.monotonic() + 40
    stage.wait_for("the disk to have been full for a while", lambda: fill() or time.monotonic() > until)
    assert "MB free" in stage.log("server") and len(history(stage).rounds) <= number
    ballast.unlink()
    await_full_round(stage)
    assert repeated_rounds(stage) - before <= {number}


def test_nodes_refuse_an_altered_app_bundle(stage):
    bundle, ran = stage.volume("server") / "app.fab", stage.root / "ran"
    pinned = bundle.read_bytes()
    files = {
        "pyproject.toml": app_manifest().replace(b"fedcip_client.app:app", b"altered:app"),
        "altered.py": f"open({str(ran)!r}, 'w')\nfrom fedcip_client.app import app as a\napp = a\n".encode(),
    }
    stage.stop("server")
    sent = len(history(stage).deliveries)
    bundle.write_bytes(build_fab_from_files(files)[0])
    stage.start("server")
    assert stage.wait_for_exit(*stage.clients) == [2] * len(stage.clients)
    assert all("the owner pinned" in stage.log(name).splitlines()[-1] for name in stage.clients)
    assert not ran.exists() and len(history(stage).deliveries) == sent

    stage.stop("server")
    bundle.write_bytes(pinned)
    stage.up("server", *stage.clients)
    await_full_round(stage)


def test_a_newcomer_is_refused_until_its_order_comes_and_then_trains_on_its_own_data(stage):
    train, data = load_dataset("digits", None).train, stage.root / "own.npz"
    np.savez(
        data, x_train=train.x[:300], y_train=train.y[:300], x_test=train.x[300:340], y_test=train.y[300:340]
    )
    # The owner works from its kit alone, so the order does not reach the server by itself.
    owner = shutil.copytree(stage.volume("owner") / "owner", stage.root / "elsewhere" / "owner")
    stage.run("tracer", "fedcip", "enrol", NEWCOMER, "--federation", owner)
    stage.add_client("client-new", owner.parent / "clients" / NEWCOMER, "--data", data)
    assert stage.wait_for_exit("client-new") == [2]
    assert "does not admit this node" in stage.log("client-new").splitlines()[-1]
    assert NEWCOMER not in history(stage).members

    stage.run("server", "fedcip", "server", "obey", "/kit", *owner.glob("orders/*.json"))
    stage.start("client-new")
    stage.wait_for("the enrolment", lambda: NEWCOMER in history(stage).members)
    await_full_round(stage)
    assert history(stage).joined[NEWCOMER].samples == 300


def test_a_traced_member_is_revoked_refused_and_sent_nothing_more(stage):
    leak = sorted(stage.volume("client-02").glob("received/*.safetensors"))[-2]
    found = verdict(stage, leak)
    assert (found["verdict"], found["candidates"]) == ("sole-suspect", ["client-02"])

    as_owner(stage, "revoke", "client-02")
    stage.wait_for("the revocation", lambda: history(stage).revoked)
    sent = [each for each in history(stage).deliveries if each.client == "client-02"]
    assert stage.wait_for_exit("client-02") == [2]
    assert "does not admit this node" in stage.log("client-02").splitlines()[-1]
    await_full_round(stage)
    assert [each for each in history(stage).deliveries if each.client == "client-02"] == sent
    assert status(stage)["revoked"] == ["client-02"]
    found = verdict(stage, leak)
    assert (found["verdict"], found["candidates"]) == ("sole-suspect", ["client-02"])


def test_the_run_completes_and_each_final_copy_names_its_member(stage):
    as_owner(stage, "finish")
    stage.wait_for("the ledger to close", lambda: history(stage).closing)
    check_ledger(stage)
    assert history(stage).closing.unconfirmed == {}
    for service, name in members(stage).items():
        copy = stage.volume(service) / "model.safetensors"
        if name in history(stage).revoked:
            assert not copy.exists()
        else:
            assert stage.wait_for_exit(service, "server") == [0, 0]
            found = verdict(stage, copy)
            assert (found["verdict"], found["accused"]) == ("named", [name])
