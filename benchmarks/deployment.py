"""Time, memory and disk of deployed runs, through the proxy and with TLS, all on one machine.

python -m benchmarks.deployment [rounds] [cohort] [resnet18] [--rounds 50]
"""

import argparse
import contextlib
import os
import re
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import psutil

from fedcip_client.data.datasets import load_dataset
from fedcip_common.kit.kits import ServerSecrets, open_kit
from fedcip_common.kit.progress import read_metrics
from harness.deployment import history, stage_for

PARTS = {
    "ServerApp": ("server", "flwr-serverapp"),
    "SuperLink": ("server", "flower.gate"),
    "trainer": ("client-00", "spawn_main"),
}


def memory(process, field):
    """In MB."""
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 976.5625


def measure(model, clients, rounds, enlarge=1):
    """Prints a run's figures, and returns for each round the most memory and disk that was seen in it."""
    with tempfile.TemporaryDirectory() as name:
        root, digits = Path(name), load_dataset("digits", None)
        x_train, x_test = (
            part.x.repeat(enlarge, 2).repeat(enlarge, 3) for part in (digits.train, digits.test)
        )
        np.savez(
            root / "data.npz", x_train=x_train, y_train=digits.train.y, x_test=x_test, y_test=digits.test.y
        )
        settings = {
            "task": {"model": model, "dataset": "data.npz"},
            "federation": {"clients": clients, "fraction": 1.0, "rounds": rounds},
            "training": {"epochs": 1, "batch-size": 32},
        }
        with stage_for(root, **settings) as stage:
            stage.up("proxy", "server", *stage.clients)
            stage.wait_for("the first deliveries", lambda: history(stage).deliveries)
            seen, peak = watch(stage)
            assert stage.wait_for_exit("server", *stage.clients) == [0] * (clients + 1)
            assert "Fault" not in stage.log("server"), stage.log("server")
            report(stage, model, peak)
            return seen


def watch(stage):
    server, seen, peak = stage.volume("server"), {}, {}
    processes = {label: stage.part(*where) for label, where in PARTS.items()}
    processes |= {"launcher": stage.processes["server"], "node": stage.processes["client-00"]}

    def sample():
        with contextlib.suppress(OSError, TypeError, psutil.Error):  # They end when the run does.
            now = {label: memory(process, "VmRSS") for label, process in processes.items()}
            now["disk"] = sum(path.stat().st_size for path in (server / "parcels").rglob("*")) / 1e6
            most = seen.setdefault(len(read_metrics(server)) + 1, now)
            most.update({label: max(most[label], value) for label, value in now.items()})
            peak.update({label: memory(process, "VmHWM") for label, process in processes.items()})
        return stage.processes["server"].poll() is not None

    stage.wait_for("the run", sample, patience=7200)
    return seen, peak | {"disk": max(each["disk"] for each in seen.values())}


def report(stage, model, peak):
    server = stage.volume("server")
    *rounds, final = read_metrics(server)
    assert all(each.applied and not each.faults for each in (*rounds, final))
    work = [
        re.findall(r"Training\.\n(?:\S+ round .*\n)?.* Replied: ([\d.]+) s", stage.log(name))
        for name in stage.clients
    ]
    slowest = [max(map(float, times)) for times in zip(*work, strict=True)]
    beyond = [each.seconds - seconds for each, seconds in zip(rounds, slowest, strict=True)]
    size = open_kit(ServerSecrets, server).terms.layout.values
    print(
        f"{model}, {size:,} weights, {len(stage.clients)} clients, {len(rounds)} rounds, "
        f"load {os.getloadavg()[0]:.1f}: accuracy {final.accuracy:.1%}\n"
        f"  a round: {median(each.seconds for each in rounds):.1f} s, "
        f"{(rounds[-1].bytes_down + rounds[-1].bytes_up) / 1e6:.0f} MB; beyond the slowest client's work "
        f"{median(beyond):.1f} s (most {max(beyond):.1f})\n  peak MB: {figures(peak)}",
        flush=True,
    )


def figures(values):
    return ", ".join(f"{label} {value:.1f}" for label, value in values.items())


def rounds(arguments):
    seen = measure("mlp", clients=3, rounds=arguments.rounds)
    for first in range(1, arguments.rounds, 10):
        ten = [seen[number] for number in range(first, first + 10) if number in seen]
        most = {label: max(each[label] for each in ten) for label in ten[0]}
        print(f"  most MB in rounds {first} to {first + 9}: {figures(most)}")


def cohort(_):
    for clients in (3, 9):
        measure("cnn", clients, rounds=2, enlarge=4)


def resnet18(_):
    measure("resnet18", clients=3, rounds=2)


if __name__ == "__main__":
    runs = {each.__name__: each for each in (rounds, cohort, resnet18)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", default=list(runs))
    parser.add_argument("--rounds", type=int, default=50, help="of the run called rounds")
    options = parser.parse_args()
    for name in options.runs:
        runs[name](options)
