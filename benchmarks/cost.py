"""What protection costs a model, as `fedcip compare` measures it.

python -m benchmarks.cost cnn table-1k
python -m benchmarks.cost resnet --data-dir IMAGES
python -m benchmarks.cost transformer lora --data-dir REVIEWS
"""

import fedcip
from benchmarks.federations import parser, spread
from benchmarks.tasks import TASKS, finished_task
from fedcip.comparison import compare
from fedcip.provisioning import stored_config
from harness.federations import final_copy

FIGURES = ("protected", "owners_copy", "plaintext", "alone")


def main():
    options = parser(__doc__)
    options.set_defaults(seeds=3)
    options.add_argument("tasks", nargs="+", choices=TASKS)
    arguments = options.parse_args()
    print(f"| Model | Final copies | Owner's copy | Plaintext | Alone | Lost | Named |\n{'|---' * 7}|")
    for task in arguments.tasks:
        results, named = [], 0
        for seed in range(arguments.seeds):
            run = finished_task(arguments, task, seed)
            results.append(compare(stored_config(run / "owner"), run, None, None, lambda line: None))
            named += fedcip.trace(final_copy(run, "client-01"), federation=run).accused == ("client-01",)
        cells = [spread([getattr(each, name) for each in results]) for name in FIGURES]
        cells.append(spread([each.plaintext - each.protected for each in results]))
        print(f"| `{task}` | {' | '.join(cells)} | {named} of {len(results)} |", flush=True)


if __name__ == "__main__":
    main()
