"""One long run meets each fault. Each test leaves it whole, so their order is free: `make e2e`."""

import re
import subprocess
import time
import tomllib
from collections import Counter

import pytest
import tomli_w

from fedcip_common.kit.progress import read_metrics
from harness.deployment import as_owner, history, status
from harness.network import can_isolate
from tests.deployment.long_run import await_full_round, finish, long_stage

pytestmark = pytest.mark.e2e
needs_root = pytest.mark.skipif(not can_isolate(), reason="needs namespaces and mounts")

VICTIM = "client-01"


@pytest.fixture(scope="module")
def stage(caddy, tmp_path_factory):
    stage = long_stage(tmp_path_factory.mktemp("faults"))
    if stage.isolated:
        subprocess.run(
            ["mount", "-t", "tmpfs", "-o", "size=200m", "tmpfs", stage.volume("server")], check=True
        )
        stage.callback(subprocess.run, ["umount", "--lazy", stage.volume("server")])
    with stage:
        stage.up()
        await_full_round(stage)
        yield stage
        finish(stage)


def repeated_rounds(stage):
    """But for those that ended unapplied, which are held anew."""
    now = history(stage)
    times = Counter((each.client, each.round) for each in now.deliveries)
    void = Counter(each.round for each in now.rounds if not each.checkpoint)
    return {number for (_, number), count in times.items() if count > 1 + void[number]}


def hold_round(stage):
    """Suspend the victim's trainer, and return it and the round that now waits for it."""
    trainer = stage.part(VICTIM, "spawn_main")

    def last_line():
        return stage.log(VICTIM).splitlines()[-1]

    def suspend_while_idle():
        trainer.suspend()
        return last_line().endswith(" to send.") or trainer.resume()

    while True:
        stage.wait_for("the victim to be idle", suspend_while_idle)
        stage.wait_for("a message for the victim", lambda: last_line().endswith((" Training.", " Joining.")))
        if last_line().endswith(" Training."):
            return trainer, history(stage).done + 1
        trainer.resume()  # A node that has reconnected may be asked to join a round or two later.


def applied(stage, number):
    return next(each for each in history(stage).rounds if each.round == number and each.checkpoint)


def check_left_out(stage, number, fault):
    stage.wait_for("the round to end", lambda: history(stage).done >= number)
    outcome = applied(stage, number)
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
    assert VICTIM in applied(stage, number).uploads


@pytest.mark.parametrize("part", ["flwr-serverapp", "flower.gate", "the launcher"])
def test_a_killed_server_repeats_only_the_round_in_flight(stage, part):
    before = repeated_rounds(stage)
    trainer, number = hold_round(stage)
    (stage.processes["server"] if part == "the launcher" else stage.part("server", part)).kill()
    await_full_round(stage)
    assert repeated_rounds(stage) - before == {number}
    assert applied(stage, number).faults == {}
    assert not trainer.is_running()


def test_settings_are_amended_in_mid_run_and_outlast_a_killed_server(stage):
    path = stage.root / "federation.toml"
    settings = tomllib.loads(path.read_text())
    settings["training"]["learning-rate"], settings["federation"]["rounds"] = 0.02, 2000
    path.write_text(tomli_w.dumps(settings))
    as_owner(stage, "amend", path)
    stage.wait_for("the amendment", lambda: history(stage).amendments)
    stage.part("server", "flwr-serverapp").kill()
    await_full_round(stage)
    assert len(history(stage).amendments) == 1 and status(stage)["rounds"] == 2000
    assert read_metrics(stage.volume("server"))[-1].learning_rate == 0.02
    assert re.search(r"round \d+/2000  accuracy +\d", stage.log(VICTIM))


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

    def fill():  # Again and again, since the server frees its parcels when it fails.
        with pytest.raises(OSError, match="No space left"), ballast.open("ab", buffering=0) as file:
            while True:
                file.write(bytes(2**20))

    fill()
    trainer.resume()
    until = time.monotonic() + 40
    stage.wait_for("the disk to have been full for a while", lambda: fill() or time.monotonic() > until)
    done = history(stage).done  # The held round may just have fitted, and then the next is the one cut short.
    assert "MB free" in stage.log("server") and done <= number
    ballast.unlink()
    await_full_round(stage)
    assert repeated_rounds(stage) - before <= {done + 1}
