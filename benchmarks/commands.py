"""Times the commands and the API's calls on three federations: python -m benchmarks.commands

The data is random, since only its size matters here. Text commands are in text_scale.py, and those of a
deployment in deployment.py.
"""

import argparse
import importlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import chdir, contextmanager
from pathlib import Path

import numpy as np
import tomli_w
from PIL import Image

import fedcip
from harness.federations import owner, run_until
from harness.service import TOKEN, as_command

KIT = "run/clients/client-01"
LEAK = f"{KIT}/model.safetensors"
RNG = np.random.default_rng(0)


def table(rows, columns):
    values = np.column_stack([RNG.normal(size=(rows, columns)), RNG.integers(3, size=rows)])
    header = ",".join([*(f"x{number}" for number in range(columns)), "label"])
    np.savetxt("data.csv", values, "%.5g", ",", header=header, comments="")
    return {"dataset": "data.csv"}


def small():
    return table(500, 12), {"clients": 3, "fraction": 1.0}


def crowd():
    return table(30_000, 400), {"clients": 200, "fraction": 0.1}


def heavy():
    for client in range(4):
        for number in range(150):
            path = Path(f"client-{client:02}", f"class-{number % 3}", f"{number}.jpg")
            path.parent.mkdir(parents=True, exist_ok=True)
            if client == 0:
                Image.fromarray(RNG.integers(256, size=(120, 160, 3), dtype="u1")).resize((1600, 1200)).save(
                    path
                )
            else:
                path.hardlink_to(Path("client-00", *path.parts[1:]))
    return {"dataset": "{client}", "image-size": 160}, {"clients": 4, "fraction": 1.0}


def samples():
    return "data.csv" if Path("data.csv").exists() else "client-00"


class Stopwatch:
    def __init__(self):
        self.seconds = defaultdict(list)

    @contextmanager
    def __call__(self, name):
        began = time.monotonic()
        yield
        self.seconds[name].append(time.monotonic() - began)
        print(f"{name}: {self.seconds[name][-1]:.2f}", file=sys.stderr)

    def command(self, name, *arguments):
        with self(f"`fedcip {name}`"):
            command = [sys.executable, "-m", "fedcip", *name.split(), *map(str, arguments)]
            return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def commands(watch):
    run, there = watch.command, ("--federation", "run")
    run("--help")
    run("check", "settings.toml")
    run("init", "settings.toml", "--out", "other")
    longer = Path("settings.toml").read_text().replace("rounds = 3", "rounds = 4")
    Path("longer.toml").write_text(longer)
    run("amend", "longer.toml", "--federation", "other")
    run_until(Path("other"), 2)
    run("enrol", "newcomer", "--federation", "other")
    run("revoke", "newcomer", "--federation", "other")
    run("finish", "--federation", "other")
    run("simulate", "settings.toml", "--out", "run")
    run("status", "run")
    run("handover", "run", "--out", "handover")
    run("backup", *there, "--out", "backup")
    run("init --after", "run", "settings.toml", "--out", "next")
    shutil.rmtree("run/owner/relatives")  # The audits below are of one federation.
    run("export", *there, "--out", "owners.safetensors")
    run("trace", LEAK, *there)
    run("trace --report", "report.html", LEAK, *there)
    run("attack --only prune-50", *there)
    run("compare", "settings.toml", "--out", "run")
    run("predict", KIT, samples(), "--out", "predictions.csv")
    run("probe --write", "sheets", *there, "--data", samples())
    run("reissue", "client-02", *there, "--out", "reissued")


def service(watch):
    run, serving = watch.command, as_command("run", "store")
    with watch("`fedcip tracer serve`, until it listens"):
        tracer = serving.__enter__()
    try:
        os.environ |= {"FEDCIP_TRACER_URL": tracer.url, "FEDCIP_TRACER_TOKEN": TOKEN}
        run("trace --url", tracer.url, LEAK)
        case = run("case open", "A leak").strip()
        run("case add", case, LEAK)
        run("case show", case)
        run("case list")
        run("case bundle", case, "--out", "bundle.zip")
        run("tracer ledger")
        run("tracer log")
    finally:
        serving.__exit__(None, None, None)
    secrets = owner(Path("run")).secrets
    run("tracer disclose", "bundle.zip", "--federation", "run", "--out", "disclosure")
    commitment = secrets.audit.commitment(secrets.terms).hex()
    run("tracer verify", "bundle.zip", LEAK, "--disclosure", "disclosure", "--commitment", commitment)


def calls(watch):
    """With torch loaded already, as in a user's program. `fedcip.simulate` is the command's own code."""
    importlib.import_module("fedcip.provisioning.plan")

    with watch("`fedcip.check`"):
        fedcip.check("settings.toml")
    with watch("`fedcip.init`"):
        fedcip.init("third", "settings.toml")
    with watch("`fedcip.trace`"):
        assert fedcip.trace(LEAK, federation="run").accused == ("client-01",)
    with watch("`fedcip.load_model`"):
        model = fedcip.load_model(KIT)
    with watch("`fedcip.predict`"):
        fedcip.predict(KIT, samples())
    with watch("`fedcip.probe`, until it names the leaker"):
        options = {"federation": "run", "data": samples(), "queries": 2000, "say": lambda line: None}
        assert fedcip.probe(lambda x: model(x).argmax(1), **options).accused == ("client-01",)


def main():
    known = {each.__name__: each for each in (small, crowd, heavy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("federations", nargs="*", default=list(known))
    names, watch = parser.parse_args().federations, Stopwatch()
    for name in names:
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            task, federation = known[name]()
            Path("settings.toml").write_text(
                tomli_w.dumps({"task": task, "federation": federation | {"rounds": 3}})
            )
            for part in (commands, service, calls):
                part(watch)
    print(f"| Seconds | {' | '.join(names)} |\n{'|---' * (1 + len(names))}|")
    for name, seconds in watch.seconds.items():
        print(f"| {name} | {' | '.join(f'{each:.1f}' for each in seconds)} |")
    print(f"The load was {os.getloadavg()[0]:.1f}.")


if __name__ == "__main__":
    main()
