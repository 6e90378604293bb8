"""What protection costs the pretrained examples, and whether their final copies are traced.

python -m benchmarks.pretrained resnet --data-dir IMAGES
python -m benchmarks.pretrained lora --data-dir REVIEWS
"""

from unittest import mock

import numpy as np

import fedcip
from benchmarks.federations import accuracy, final_accuracy, finished, parser, plaintext_twin, spread
from examples.lora import lora
from examples.pretrained import pretrained
from fedcip.api import configure
from harness.federations import final_copy

LEAKER = "client-00"


def settings(example, folder):
    if example == "resnet":
        return pretrained.SETTINGS | {"model": pretrained.build, "dataset": folder}
    return lora.SETTINGS | {"model": lora.build, "loaders": lora.loaders, "data_dir": folder}


def verdicts(example, run):
    suspects = [final_copy(run, LEAKER)]
    if example == "lora":
        suspects.append(run / "merged")
        lora.merge(*suspects)
    reports = (fedcip.trace(suspect, federation=run) for suspect in suspects)
    return ", ".join(" ".join([report.verdict, *report.accused]) for report in reports)


def main():
    options = parser(__doc__)
    options.set_defaults(seeds=3)
    options.add_argument("example", choices=["resnet", "lora"])
    options.add_argument("--precision", default="auto", help="as training.precision")
    arguments = options.parse_args()
    example, pairs = arguments.example, []
    print(f"| Seed | Protected | Unprotected | {LEAKER}'s copy, and merged |\n{'|---' * 4}|")
    for seed in range(arguments.seeds):
        chosen = settings(example, arguments.data_dir) | {"seed": seed, "precision": arguments.precision}
        with mock.patch("fedcip_client.training.accuracy", return_value=None):  # Only the end's is wanted.
            run = finished(
                configure(None, chosen), arguments.runs / f"{example}-{seed}", arguments.most_rounds
            )
        pairs.append(pair := (final_accuracy(run, members=1), accuracy(run, plaintext_twin(run))))
        print(f"| {seed} | {spread(pair[0])} | {spread(pair[1])} | {verdicts(example, run)} |", flush=True)
    protected, unprotected = np.transpose(pairs)
    print(f"| Mean | {spread(protected)} | {spread(unprotected)} | {spread(unprotected - protected)} lost |")


if __name__ == "__main__":
    main()
