"""Whole runs of FedCIP, of Flower's FedAvg in plaintext and of its SecAgg+, with the same training.

python -m benchmarks.whole [simulated] [deployed]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import tomllib
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import tomli_w
from flwr.cli.build import build_fab_from_files

from fedcip.provisioning import provision, stored_config
from fedcip.simulation import plan_job
from fedcip_common.flower.control import Control, free_port
from fedcip_common.flower.environment import LOOPBACK, flower_environment, prepare_home, private_environment
from fedcip_common.flower.fab import app_manifest
from fedcip_common.flower.jobs import simulator
from fedcip_common.kit.progress import read_metrics
from fedcip_common.supervision import supervised
from harness import federations
from harness.deployment import REPOSITORY, stage_for

STOCK = {"plaintext": "Plaintext FedAvg", "secagg": "SecAgg+"}
PATIENCE = 7200


@contextmanager
def stock_engine(kind, folder, log, module="benchmarks.stock_flower"):
    """A simulation of a stock app, with the resources that FedCIP's has."""
    apps = {f"{role}_app": f"{module}:{kind}_{role}" for role in ("server", "client")}
    job, _ = plan_job(stored_config(folder / "owner"), folder)
    with simulator() as start:
        yield start(job.model_copy(update=apps | {"log": str(log.name)}))


def run_stock(start, kind, folder, config):
    """The seconds until the last round's end, those of each round but the first, and the last accuracy."""
    notes, began = folder / "rounds.jsonl", time.time()
    notes.write_text("")
    with (folder / "stock.log").open("w+b", buffering=0) as log, start(kind, folder, log) as process:
        while True:
            has_ended = process.poll() is not None or time.time() > began + PATIENCE
            if notes.read_text().count("\n") == config.federation.rounds:
                break
            assert not has_ended, Path(log.name).read_text()[-4000:]
            time.sleep(0.1)
    rounds = list(map(json.loads, notes.read_text().splitlines()))
    return time.time() - began, np.diff([each["time"] for each in rounds]), rounds[-1]["accuracy"]


def our_rounds(server):
    *rounds, _ = read_metrics(server)
    assert all(each.applied and not each.faults for each in rounds)
    return [each.seconds for each in rounds[1:]], rounds[-1].accuracy


def row(name, whole, rounds, accuracy):
    print(f"| {name} | {whole:.1f} | {np.median(rounds):.2f} | {accuracy:.1%} | {os.getloadavg()[0]:.1f} |")


def simulated(arguments, root):
    """The defaults are the paper's setting: 10 clients, 5 a round, 2 epochs."""
    task = {"model": arguments.model, "dataset": arguments.dataset, "data-dir": arguments.data_dir}
    training = {"device": "cpu", "precision": arguments.precision}
    tables = {"task": task, "federation": {"rounds": arguments.rounds}, "training": training}
    (root / "federation.toml").write_text(tomli_w.dumps(tables))
    began, folder = time.time(), root / "run"
    command = [sys.executable, "-m", "fedcip", "simulate", root / "federation.toml", "--out", folder]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    row("FedCIP", time.time() - began, *our_rounds(folder / "server"))
    for kind in arguments.beside:
        row(STOCK[kind], *run_stock(stock_engine, kind, folder, federations.config(tables)))


def deployed(arguments, root):
    """Three clients on the digits, which train in no time. Only FedCIP has TLS and a proxy to pay for."""
    tables = {
        "task": {"model": arguments.model},
        "federation": {"clients": 3, "fraction": 1.0, "rounds": arguments.rounds},
        "training": {"epochs": 1, "device": "cpu"},
    }
    with stage_for(root, **tables) as stage:
        began = time.time()
        stage.up("proxy", "server", *stage.clients)
        assert stage.wait_for_exit("server") == [0]
        row("FedCIP", time.time() - began, *our_rounds(stage.volume("server")))
    config, folder = federations.config(tables), root / "stock"
    provision(config, folder)
    for kind in arguments.beside:
        row(STOCK[kind], *run_stock(real_link, kind, folder, config))


@contextmanager
def real_link(kind, folder, log, nodes=3):
    """A SuperLink on SQLite and SuperNodes on loopback, as Flower ships them."""
    manifest = tomllib.loads(app_manifest(str(folder)).decode())
    manifest["tool"]["flwr"]["app"]["components"] = {
        f"{role}app": f"benchmarks.stock_flower:{kind}_{role}" for role in ("server", "client")
    }
    prepare_home(home := folder.parent / kind)
    environment, port = flower_environment() | private_environment(home), free_port()
    local = ["--insecure", "--host", LOOPBACK, "--port"]
    with ExitStack() as stack:

        def launch(*command):
            return stack.enter_context(supervised(list(map(str, command)), environment, log))

        link, control = launch("flower-superlink", *local, port, "--database", home / "db"), Control(port)
        control.wait_until_up(lambda: link.poll() is None)
        for index in range(nodes):
            identity = ["--superlink", f"{LOOPBACK}:{port}", "--node-config", f"partition-id={index}"]
            launch("flower-supernode", *local, free_port(), *identity)
        control.start_run(build_fab_from_files({"pyproject.toml": tomli_w.dumps(manifest).encode()})[0])
        yield link


if __name__ == "__main__":
    runs = {each.__name__: each for each in (simulated, deployed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", default=list(runs))
    parser.add_argument("--model", default="cnn")
    parser.add_argument("--beside", nargs="*", choices=STOCK, default=list(STOCK))
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--precision", default="auto", help="of a simulated run, as training.precision")
    parser.add_argument("--dataset", default="fashion-mnist")
    parser.add_argument("--data-dir", default="/usr/share/datasets/fashion-mnist")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(REPOSITORY)]))
    for each in options.runs:
        print(f"\n| {each.capitalize()} | Whole run, s | A later round, s | Accuracy | Load |\n{'|---' * 5}|")
        with tempfile.TemporaryDirectory() as scratch:
            runs[each](options, Path(scratch))
