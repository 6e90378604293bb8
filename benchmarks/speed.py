"""An encrypted round of FedCIP against one of NVIDIA FLARE, by turns: `make bench`.

Ours is a whole round of the real server and clients, one after another, without training and evaluation.
"""

import argparse
import json
import os
import subprocess
from pathlib import Path

from benchmarks.untrained import SHAPES, medians, time_rounds

CLIENTS = 5


def row(model, size, name, cost):
    print(
        f"| `{model}`, {size:,} | {name} | {cost['cpu']:.2f} | {cost['wall']:.2f} "
        f"| {cost['up'] / size:.2f} | {cost['down'] / size:.2f} |",
        flush=True,
    )


def compare(model, repeats, flare):
    theirs = []

    def their_round(layout):
        shapes = {tensor.name: tensor.shape for tensor in layout.packed}
        print(json.dumps({"shapes": shapes, "clients": CLIENTS}), file=flare.stdin, flush=True)
        answers = (line for line in flare.stdout if line.startswith("{"))  # TenSEAL prints warnings there.
        theirs.append(json.loads(next(answers)))

    layout, ours = time_rounds(model, CLIENTS, CLIENTS, repeats, their_round)
    ours, theirs, size = medians(ours), medians(theirs), layout.values
    row(model, size, "FLARE", theirs)
    row(model, size, "FedCIP", ours)
    return {
        "cpu_ratio": round(theirs["cpu"] / ours["cpu"], 2),
        "wall_ratio": round(theirs["wall"] / ours["wall"], 2),
        "upload_bytes_per_parameter": round(ours["up"] / size, 2),
        "download_bytes_per_parameter": round(ours["down"] / size, 2),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flare-python", default=".venv-flare/bin/python")
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="only FedCIP's rows, with no FLARE and no JSON")
    arguments = parser.parse_args()
    print(f"{len(os.sched_getaffinity(0))} cores, load {os.getloadavg()[0]:.1f}\n")
    print(f"| Model, values | System | CPU s | Wall s | Bytes up | Bytes down |\n{'|---' * 6}|")
    if arguments.alone:
        for model in arguments.models:
            layout, ours = time_rounds(model, CLIENTS, CLIENTS, arguments.repeats)
            row(model, layout.values, "FedCIP", medians(ours))
        return
    command = [arguments.flare_python, "-I", Path(__file__).with_name("flare_round.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as flare:
        results = {model: compare(model, arguments.repeats, flare) for model in arguments.models}
    last = arguments.models[-1]
    print(json.dumps({"model": last} | results[last] | {"models": results}))


if __name__ == "__main__":
    main()
