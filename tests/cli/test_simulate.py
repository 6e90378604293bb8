"""The commands that run Flower's simulation engine, as separate processes."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from flwr.proto.control_pb2 import ListRunsRequest

from fedcip_common.flower.control import Control, free_port
from fedcip_common.flower.environment import LOOPBACK, flower_environment
from fedcip_common.flower.jobs import PRELOADED, Job, simulator
from fedcip_common.supervision import supervised
from harness.federations import final_copy, history, trace

SETTINGS = """
[task]
model = "beside:build"
[federation]
clients = ["Ärzte & Co", "b", "c", "d"]
fraction = 0.75
rounds = 6
[training]
device = "cpu"
"""
MODEL = """
from torch import nn
def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 100), nn.ReLU(), nn.Linear(100, 10))
"""
CRASHING = """
import os, pathlib

def train(model, loader, optimizer, device, context):
    if context.round == 2:
        try:
            pathlib.Path(__file__).with_name("crashed").touch(exist_ok=False)
        except FileExistsError:
            return
        os._exit(9)
"""
HELD = """
import pathlib, time
def train(model, loader, optimizer, device):
    here = pathlib.Path(__file__).parent
    while (here / "hold").exists() and any(here.glob("*/server/metrics.jsonl")):
        time.sleep(0.05)
"""


@pytest.fixture
def settings(tmp_path):
    (tmp_path / "beside.py").write_text(MODEL)
    (tmp_path / "settings.toml").write_text(SETTINGS)
    return tmp_path / "settings.toml"


def start(tmp_path, *arguments):
    """Every process that descends from the command inherits a variable by which the test can find it."""
    return subprocess.Popen(
        [sys.executable, "-m", "fedcip", *map(str, arguments)],
        env=os.environ | {"STARTED_IN": str(tmp_path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def eventually(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_killed_simulation_leaves_no_process_and_resumes(tmp_path, settings):
    out = tmp_path / "a run"
    settings.write_text(SETTINGS.replace("[federation]", 'train = "held:train"\n[federation]'))
    (tmp_path / "held.py").write_text(HELD)
    (tmp_path / "hold").touch()  # The second round lasts until the kill.
    first = start(tmp_path, "simulate", settings, "--out", out)
    assert "train at a time, on" in first.stdout.readline()
    assert first.stdout.readline().startswith("round 1/6")
    family = psutil.Process(first.pid).children(recursive=True)
    assert len(family) > 3
    for each in family:  # No other user of the host has anything to connect to.
        with contextlib.suppress(psutil.NoSuchProcess):
            assert each.net_connections() == []
    os.killpg(first.pid, signal.SIGKILL)
    first.communicate()
    (tmp_path / "hold").unlink()
    key, done = (out / "owner" / "kit.json").read_bytes(), len(history(out).rounds)

    # Meanwhile the project is moved, and its settings are edited.
    (moved := tmp_path / "moved").mkdir()
    for each in tmp_path.glob("*.py"):
        each.move_into(moved)
    out, settings = out.move_into(moved), settings.move_into(moved)
    settings.write_text(settings.read_text().replace("rounds = 6", "rounds = 4"))
    output, noise = (second := start(tmp_path, "simulate", settings, "--out", out)).communicate()
    assert (second.returncode, noise) == (0, "")
    assert done == 1 and "Resuming after round" in output and "round 4/4" in output
    assert not [each for each in family if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]
    assert not [
        each
        for each in psutil.process_iter(["environ"])
        if (each.info["environ"] or {}).get("STARTED_IN") == str(tmp_path)
    ]
    assert (out / "owner" / "kit.json").read_bytes() == key
    assert trace(out, final_copy(out, "Ärzte & Co")).accused == ("Ärzte & Co",)
    assert "complete already" in start(tmp_path, "simulate", settings, "--out", out).communicate()[0]


def test_a_temporary_folder_that_is_too_long_for_a_socket(tmp_path, monkeypatch):
    """Python allows for four bytes less than its socket's name has, so only a few lengths fail."""
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        Path(folder := f"{short}/".ljust(61, "x")).mkdir()
        monkeypatch.setattr(tempfile, "tempdir", folder)
        with simulator() as begin:
            engine = begin(
                Job(federation=str(tmp_path), nodes=1, workers=1, cores_each=1, log=str(tmp_path / "log"))
            )
            eventually(lambda: (tmp_path / "log").exists() or engine.poll() is not None)
    assert (tmp_path / "log").exists()


def test_a_simulated_client_that_crashes_costs_itself_one_round(tmp_path, settings):
    settings.write_text(SETTINGS.replace("[federation]", 'train = "crashing:train"\n[federation]'))
    (tmp_path / "crashing.py").write_text(CRASHING)
    assert start(tmp_path, "simulate", settings, "--out", tmp_path / "run").wait() == 0
    past = history(tmp_path / "run")
    assert past.is_complete and [fault for each in past.rounds for fault in each.faults.values()] == [
        "unreachable"
    ]


def test_plain_flwr_run_works_on_the_kits(tmp_path, settings):
    out, port = tmp_path / "run", free_port()
    assert start(tmp_path, "init", settings, "--out", out).wait() == 0
    (out / "flower" / "flwr").mkdir()
    (out / "flower" / "flwr" / "config.toml").write_text(
        f'[superlink.mine]\naddress = "{LOOPBACK}:{port}"\ninsecure = true\n'
    )
    sourced = ["sh", "-c", '. "$0" && exec "$@"', str(out / "flower" / "env.sh")]
    superlink = ["flower-superlink", "--insecure", "--simulation", "--port", str(port)]
    with supervised([*sourced, *superlink], flower_environment(), subprocess.DEVNULL) as supervisor:
        control = Control(port)
        control.wait_until_up(lambda: supervisor.poll() is None)
        flwr_run = [
            "flwr",
            "run",
            out / "app",
            "mine",
            "--federation-config",
            "num-supernodes=4",
            "--format",
            "json",
        ]
        started = subprocess.run(
            [*sourced, *flwr_run], env=flower_environment(), capture_output=True, check=True
        )
        run = int(json.loads(started.stdout)["run-id"])
        eventually(lambda: control.client.ListRuns(ListRunsRequest(run_id=run)).run_dict[run].finished_at)
    assert trace(out, final_copy(out, "b")).accused == ("b",)


def test_the_demo_ends_with_a_name_and_a_report(tmp_path):
    output, noise = (demo := start(tmp_path, "demo", "--out", tmp_path / "demo")).communicate()
    assert (demo.returncode, noise) == (0, "")
    assert "Verdict: sole-suspect" in output and "Verdict: named" in output
    assert "Its answers show the fingerprint" in output
    assert (tmp_path / "demo" / "report.html").exists()


def test_nothing_that_is_loaded_before_the_fork_starts_cuda():
    """Or no simulated client could use a GPU."""
    program = (
        "import torch; torch._C._cuda_getDeviceCount = torch._C._cuda_init = lambda: exit('CUDA was "
        "started')\n"
        f"import {', '.join(PRELOADED)}"
    )
    environment = os.environ | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    assert subprocess.run([sys.executable, "-c", program], env=environment).returncode == 0
