"""Audits mixes of one to three members' models, from real runs with dropouts, restores and successors.

python -m benchmarks.mixes [--stories 24] [--mixes 50]
"""

import argparse
import json
import random
import tempfile
from collections import Counter
from pathlib import Path

from harness.schedules import Story, faults_of

SETTINGS = {
    "mlp": {},
    "mlp, weight decay 0.02": {"training": {"weight-decay": 0.02, "epochs": 3}},
    "mlp, Adam with weight decay, skewed labels": {
        "training": {"optimizer": "adam", "learning-rate": 0.001, "weight-decay": 0.005},
        "task": {"partition": "dirichlet", "concentration": 0.3},
    },
    "cnn-bn": {"task": {"model": "cnn-bn"}},
}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stories", type=int, default=24)
    parser.add_argument("--mixes", type=int, default=50)
    options = parser.parse_args(arguments)
    counts, events = {label: Counter() for label in SETTINGS}, Counter()
    for seed in range(options.stories):
        label = list(SETTINGS)[seed % len(SETTINGS)]
        with tempfile.TemporaryDirectory() as name:
            story = Story(Path(name), random.Random(seed), **SETTINGS[label])
        events += story.events
        for _ in range(options.mixes):
            leakers, finals, suspect = story.mix()
            report = story.auditor.audit([suspect])
            candidates = set(report.candidates)
            counts[label].update([*faults_of(report, leakers, finals), "mixes", report.verdict])
            counts[label]["all leakers are candidates"] += leakers <= candidates
            counts[label]["an innocent is among the candidates"] += not candidates <= leakers
            counts[label]["an innocent's fingerprint is found"] += any(
                source.member not in leakers for source in report.leaks[0].sources
            )
    print(json.dumps({"events": events, **counts, "all": sum(counts.values(), Counter())}, indent=1))


if __name__ == "__main__":
    main()
