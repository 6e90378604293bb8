"""How cost grows with the model and the cohort, and the largest runs that one machine takes.

python -m benchmarks.scale [linear] [clients] [large] [memory] [--millions N]
"""

import argparse
import contextlib
import os
import tempfile
import threading
import time
from pathlib import Path

import psutil

from benchmarks import deployment
from benchmarks.untrained import configure, medians, time_rounds
from fedcip.simulation import simulate
from fedcip_common.kit.progress import read_metrics
from harness import federations


def deep(arguments, millions):
    return f"benchmarks.deep:m{millions if arguments.millions is None else arguments.millions}"


def linear(arguments):
    print(f"| Values | Cohort | CPU s | ns for each value and client |\n{'|---' * 4}|")
    for millions, cohort in ((2, 5), (20, 5), (2, 50)):
        layout, costs = time_rounds(deep(arguments, millions), cohort, cohort, 1)
        cpu = medians(costs)["cpu"]
        print(f"| {layout.values:,} | {cohort} | {cpu:.1f} | {1e9 * cpu / layout.values / cohort:.0f} |")


def clients(_):
    task = {"dataset": "fashion-mnist", "data-dir": "/usr/share/datasets/fashion-mnist"}
    federation = {"clients": 1000, "fraction": 0.05, "rounds": 3}
    with tempfile.TemporaryDirectory() as scratch:
        config = federations.config({"task": task, "federation": federation, "training": {"device": "cpu"}})
        on_the_engine(config, Path(scratch, "run"))


def large(arguments):
    with tempfile.TemporaryDirectory() as scratch:
        on_the_engine(configure(Path(scratch), deep(arguments, 100), 3, 3, 1), Path(scratch, "run"))


def memory(arguments):
    """The ServerApp has a process of its own only in a deployment."""
    deployment.measure(deep(arguments, 30), clients=3, rounds=2)


def on_the_engine(config, folder):
    began, done, cpu, peak = time.monotonic(), threading.Event(), {}, [0, 0, 0]

    def watch():
        while not done.wait(0.5):
            total = 0
            for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
                with contextlib.suppress(psutil.Error, OSError, TypeError):
                    cpu[process.pid] = sum(process.cpu_times()[:2])
                    total += process.memory_info().rss
                    if "await_job" in "".join(process.cmdline()[:4]):
                        peak[1] = max(peak[1], deployment.memory(process, "RssAnon"))
                    elif "forkserver" in "".join(process.cmdline()):
                        peak[2] = max(peak[2], deployment.memory(process, "RssAnon"))
            peak[0] = max(peak[0], total)

    threading.Thread(target=watch, daemon=True).start()
    simulate(config, folder, lambda line: print(f"{time.monotonic() - began:6.1f} s  {line}", flush=True))
    done.set()
    assert all(each.applied and not each.faults for each in read_metrics(folder / "server"))
    print(
        f"{time.monotonic() - began:.0f} s, {sum(cpu.values()):.0f} CPU s, at most {peak[0] / 1e9:.1f} GB "
        f"in all processes, {peak[1]:.0f} MB private to the ServerApp's and {peak[2]:.0f} MB to a client's, "
        f"at a load of {os.getloadavg()[0]:.1f}"
    )


if __name__ == "__main__":
    runs = {each.__name__: each for each in (linear, clients, large, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", default=list(runs))
    parser.add_argument("--millions", type=int, help="of parameters, in place of each deep model's own")
    options = parser.parse_args()
    for name in options.runs:
        runs[name](options)
