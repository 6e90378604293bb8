"""How many leaks cycle marks need, with no fingerprints: python -m benchmarks.leaks_needed

Cohorts are drawn at random, and the ledger's records follow from them. The tracer's own rule gives the
candidates. Every mark that stands in a leaked model counts as found, as it is when nobody attacks it.
"""

import argparse
import random
from math import ceil, log

import numpy as np

from fedcip_common.config.schedule import Schedule, cohort_size
from fedcip_common.ledger import records
from fedcip_common.ledger.history import History
from fedcip_tracer.candidates import Lineage

CYCLES, CYCLE_ROUNDS, TRIALS = 100, 3, 200
SCHEDULE = Schedule(CYCLES * CYCLE_ROUNDS, CYCLE_ROUNDS)
SETTINGS = [(10, 0.3), (10, 0.5), (10, 0.8), (30, 0.5), (100, 0.1), (100, 0.5)]


def imagined_run(clients, fraction, rng):
    history = History()
    names, marks = [str(number) for number in range(clients)], {}
    history.members = {name: records.Enrolled(client=name, region=int(name), key=b"") for name in names}
    for number in range(SCHEDULE.rounds):
        if number % CYCLE_ROUNDS == 0:
            cohort = rng.sample(names, cohort_size(fraction, clients))
        history.checkpoints.append(
            records.Checkpoint(number=number, parent=None, digest=b"", marks=marks, levels=())
        )
        history.deliveries += [
            records.Delivery(client=name, checkpoint=number, round=number + 1) for name in cohort
        ]
        marks = marks | dict.fromkeys(cohort, (SCHEDULE.mark_written_in(number + 1),))
    history.closing = records.Closing(unconfirmed={})
    return history


def leaks_until_one_is_left(history, holders, leakers, rng):
    """Each leak is a random model of a cycle that has not leaked yet. Returns the count and who is left."""
    held = [each.checkpoint for each in history.deliveries if each.client in leakers and each.checkpoint]
    rng.shuffle(held)
    left, by_cycle = set(history.members), {number // CYCLE_ROUNDS: number for number in held}
    for count, number in enumerate(by_cycle.values(), 1):
        left &= holders(number)
        if len(left) <= 1:
            return count, left
    return len(by_cycle), left


def measure(clients, fraction, trials, rng):
    counts, wrong, conflicts = [], 0, 0
    for trial in range(trials):
        if trial % 50 == 0:
            history = imagined_run(clients, fraction, rng)
            lineage, known = Lineage(history, SCHEDULE), {}

        def holders(number, history=history, lineage=lineage, known=known):
            if number not in known:
                newest = [(name, marks[-1]) for name, marks in history.checkpoints[number].marks.items()]
                known[number] = lineage.candidates(newest)
            return known[number]

        first, second = rng.sample(list(history.members), 2)
        count, left = leaks_until_one_is_left(history, holders, {first}, rng)
        assert first in left
        counts.append(count if len(left) == 1 else np.inf)
        left = leaks_until_one_is_left(history, holders, {first, second}, rng)[1]
        wrong += len(left) == 1 and not left & {first, second}
        conflicts += not left
    return np.array(counts), wrong / trials, conflicts / trials


def main(trials=TRIALS):
    print("| K | C | Paper's n | Alone after n | Median | 90% | Two leakers: innocent left | conflict |")
    print("|---" * 8 + "|")
    for clients, fraction in SETTINGS:
        counts, wrong, conflicts = measure(clients, fraction, trials, random.Random(0))
        paper = ceil(round(log(clients) / -log(fraction), 9))
        median, most = np.quantile(counts, [0.5, 0.9], method="higher")
        print(
            f"| {clients} | {fraction} | {paper} | {(counts <= paper).mean():.0%} | {median:.0f} "
            f"| {most:.0f} | {wrong:.0%} | {conflicts:.0%} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=TRIALS)
    main(parser.parse_args().trials)
