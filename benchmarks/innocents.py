"""Tries to get an innocent named, by chance and by framing: python -m benchmarks.innocents"""

import dataclasses
import secrets
from collections import Counter
from math import exp

import numpy as np
import safetensors.numpy

from benchmarks.federations import NETWORKS, accuracy, federation, parser
from benchmarks.tasks import TASKS, finished_task
from fedcip.attacks import edits
from fedcip_common.crypto.keys import AuditSecret
from fedcip_tracer.evidence import Scope, open_evidence
from fedcip_tracer.examiner import Examiner
from fedcip_tracer.verdicts import judge
from harness.federations import final_copy, history, received
from harness.leaks import framing_attempts, in_memory

HOSTILE = {
    "default": NETWORKS["mlp"],
    "decay": {"training": {"weight-decay": 0.005}, "federation": {"rounds": 12}},
    "dominant": {
        "task": {"partition": "dirichlet", "concentration": 0.05},
        "training": {"optimizer": "adam", "learning-rate": 0.001, "weight-decay": 0.0005, "epochs": 1},
        "federation": {"clients": 5, "fraction": 0.6, "rounds": 12},
    },
}


def with_wrong_keys(evidence):
    secret, opening = AuditSecret(secrets.token_bytes(32)), evidence.ledger.opening
    opening = opening.model_copy(update={"commitment": secret.commitment(opening.terms)})
    return dataclasses.replace(
        evidence, secret=secret, ledger=dataclasses.replace(evidence.ledger, opening=opening)
    )


def by_chance(folders, audits):
    """Whole audits, each with fresh keys. The suspect is a final copy of this federation or of another."""
    evidences = [open_evidence(folder) for folder in folders]
    copies = [safetensors.numpy.load_file(final_copy(folder, "client-00")) for folder in folders]
    verdicts, scores = Counter(), []
    for number in range(audits):
        evidence = with_wrong_keys(evidences[number % len(folders)])
        unrelated = number % 50 == 0  # These are realigned in vain, which takes far longer.
        suspect = in_memory(copies[(number + unrelated) % len(folders)])
        measurement = Examiner(evidence).examine(suspect)
        verdicts[judge(Scope((evidence,)), [[measurement]]).verdict] += 1
        scores += [
            (z, measurement.final.tests / len(measurement.final.z)) for z in measurement.final.z.values()
        ]
    z, tests = np.array(scores).T
    print(f"{audits} audits: {dict(verdicts)}")
    print_tail(z, tests.mean())


def print_tail(z, tests):
    """Each score is the largest of so many."""
    print(f"  highest of {z.size} innocents' scores: {z.max():.2f}")
    for level in (2, 3, 4, 5):
        print(
            f"  above {level}: {(z > level).mean():.1e}, bound {min(1, tests * 2 * exp(-(level**2) / 2)):.1e}"
        )


def by_framing(name, folder):
    evidence = open_evidence(folder)
    examiner, outcomes, highest = Examiner(evidence), Counter(), 0
    for leaker in evidence.ledger.history.members:
        for _, weights in framing_attempts(folder, leaker, evidence.initial):
            report = judge(Scope((evidence,)), [[examiner.examine(in_memory(weights))]])
            wrong = set(report.accused) - {leaker} or (report.candidates and leaker not in report.candidates)
            outcomes[report.verdict + (" WRONGLY" if wrong else "")] += 1
            outcomes["an innocent's fingerprint is found"] += any(
                x.member != leaker for x in report.leaks[0].sources
            )
            highest = max(highest, *(z for each, z in report.leaks[0].final_scores.items() if each != leaker))
    samples = [each.samples for each in evidence.ledger.history.joined.values()]
    print(
        f"{name} (largest client {max(samples) / sum(samples):.0%}): {dict(outcomes)}, "
        f"highest innocent {highest:.1f}"
    )


def low_rank_escape(folders):
    """A member averages its deliveries and keeps a low-rank change from the first model, as if public."""
    for rank in (32, 10, 4):
        outcomes, accuracies, scores = Counter(), [], []
        for folder in folders:
            evidence = open_evidence(folder)
            examiner, initial = Examiner(evidence), evidence.initial
            for leaker in history(folder).members:
                if not (paths := received(folder, leaker)):
                    continue
                mean = edits.average([safetensors.numpy.load_file(path) for path in paths])
                change = edits.cut_rank({name: mean[name] - initial[name] for name in mean}, rank)
                weights = {name: initial[name] + change[name] for name in mean}
                report = judge(Scope((evidence,)), [[examiner.examine(in_memory(weights))]])
                wrong = report.candidates and leaker not in report.candidates
                outcomes[report.verdict + (" WRONGLY" if wrong else "")] += 1
                accuracies.append(accuracy(folder, weights))
                scores.append(report.leaks[0].training_scores[leaker])
        print(
            f"rank {rank}: {dict(outcomes)}, accuracy {np.mean(accuracies):.1%}, "
            f"median score {np.median(scores):.1f}"
        )


def main():
    options = parser(__doc__)
    options.add_argument("--audits", type=int, default=10_000)
    options.add_argument("--tasks", nargs="+", default=["table-1k", "table-10k"], choices=["mlp", *TASKS])
    options.add_argument("--only", nargs="+", default=["framing", "escape", "chance"])
    arguments = options.parse_args()

    def runs(task):
        if task == "mlp":
            return [federation(arguments, task, seed, **NETWORKS[task]) for seed in range(arguments.seeds)]
        return [finished_task(arguments, task, seed) for seed in range(arguments.seeds)]

    if "framing" in arguments.only:
        for name, tables in HOSTILE.items():
            by_framing(name, federation(arguments, name.replace("default", "mlp"), 0, **tables))
    if "escape" in arguments.only:
        low_rank_escape(runs("mlp"))
    if "chance" in arguments.only:
        for task in arguments.tasks:
            by_chance(runs(task), arguments.audits // len(arguments.tasks))


if __name__ == "__main__":
    main()
