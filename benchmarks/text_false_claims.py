"""Try to get a false claim: fresh triggers in each trial, against classifiers that never saw them.

    python benchmarks/text_false_claims.py DATA [--trials 1000] [--documents 5000]

The suspects are trained on 5,000 documents. Each trial makes triggers from 280 of those, with a new key.
"""

import argparse
import random
import time
from collections import defaultdict
from functools import lru_cache

import torch

from fedcip import text


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", help="documents of two classes")
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--documents", type=int, default=5000, help="on which the suspects are trained")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    chance = random.Random(0)
    rows = chance.sample(list(zip(*text.read(arguments.data), strict=True)), arguments.documents)
    unmarked = text.train(*zip(*rows, strict=True))
    other = text.make(*zip(*rows, strict=True), key=b"somebody else's key")
    first, second = unmarked.classes
    answers = lru_cache(1)(unmarked)  # Two of the suspects need them.
    suspects = {
        "unmarked": lambda texts: answers(tuple(texts)),
        "constant": lambda texts: [first] * len(texts),
        "random": lambda texts: chance.choices(unmarked.classes, k=len(texts)),
        "label-inverted": lambda texts: [
            first if each == second else second for each in answers(tuple(texts))
        ],
        "marked with another key": text.train(other.texts, other.labels),
    }

    findings = defaultdict(list)
    for _ in range(arguments.trials):
        triggers = text.make(*zip(*chance.sample(rows, 280), strict=True), key=chance.randbytes(32)).triggers
        for name, suspect in suspects.items():
            findings[name].append(text.verify(triggers, suspect, threshold=0.5))
    for name, each in findings.items():
        print(
            f"{name:24} claims {sum(finding.verified for finding in each)} of {len(each)}",
            f"least p {min(finding.p_value for finding in each):.1e}",
            f"p <= 0.05 in {sum(finding.p_value <= 0.05 for finding in each)}",
            f"claims by a threshold of 50%: {sum(finding.threshold_met for finding in each)}",
            sep=" | ",
        )
    print(f"CPU seconds in all: {time.process_time():.0f}")


if __name__ == "__main__":
    main()
