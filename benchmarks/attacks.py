"""The attacks of `fedcip attack`, over seeds, as a table.

python -m benchmarks.attacks cnn --source delivery
python -m benchmarks.attacks resnet --data-dir IMAGES
python -m benchmarks.attacks transformer lora --data-dir REVIEWS
"""

from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.federations import parser
from benchmarks.tasks import TASKS, finished_task
from fedcip.attacks.run import stage_attacks
from harness.federations import history


def is_traced(outcome, source):
    wanted = "named" if source == "final" else "sole-suspect"
    return outcome.verdict == wanted and set(outcome.candidates) == set(outcome.leakers)


def points_at_an_innocent(outcome):
    alone = outcome.candidates if outcome.verdict == "sole-suspect" else ()
    return bool({*outcome.accused, *alone} - set(outcome.leakers))


def main():
    options = parser(__doc__)
    options.set_defaults(seeds=3)
    options.add_argument("tasks", nargs="+", choices=TASKS)
    options.add_argument("--attacks", nargs="+", default=[])
    options.add_argument("--source", default="final", choices=["final", "delivery", "average"])
    options.add_argument("--epochs", type=int, default=3)
    options.add_argument("--attack-data", type=Path, help="the same, with less to test on")
    arguments = options.parse_args()
    for task in arguments.tasks:
        outcomes = defaultdict(list)
        for seed in range(arguments.seeds):
            folder = finished_task(arguments, task, seed)
            leaker = min(history(folder).rounds[-1].uploads)  # It holds the best training delivery.
            chosen = {"only": arguments.attacks, "source": arguments.source, "epochs": arguments.epochs}
            for each in stage_attacks(folder, leaker=leaker, seed=seed, data=arguments.attack_data, **chosen):
                outcomes[each.attack].append(each)
        print(f"\n| {task} | Accuracy | Lowest leaker | Highest innocent | Traced |\n{'|---' * 5}|")
        for attack, runs in outcomes.items():
            traced = sum(is_traced(each, arguments.source) for each in runs)
            wrong = sum(map(points_at_an_innocent, runs))
            print(
                f"| `{attack}` | {100 * np.mean([each.accuracy for each in runs]):.1f} "
                f"| {min(each.leaker_score or 0 for each in runs):.0f} "
                f"| {max(each.innocent_score or 0 for each in runs):.1f} "
                f"| {traced} of {len(runs)}{f', and {wrong} WRONGLY' if wrong else ''} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
