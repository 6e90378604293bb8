"""The FedCIP paper's experiments, with plots: python -m benchmarks.paper --model mlp --data-dir MNIST

Each runs under the published equations and under the default, except the sweeps of alpha and beta. Finished
runs and their figures are kept, so the same command resumes, and takes more seeds without repeating any.
"""

import json
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy
from matplotlib.figure import Figure

from benchmarks import leaks_needed
from benchmarks.federations import accuracy, federation, final_accuracy, parser, plaintext_twin, spread
from fedcip.attacks.attacker import Attacker
from fedcip.attacks.edits import prune
from fedcip.provisioning import stored_config
from fedcip_client.marking import Region
from fedcip_common.kit.kits import ClientSecrets, open_kit
from fedcip_tracer.evidence import open_evidence
from harness.federations import final_copy, history, owner

DATASETS = {"mlp": "mnist", "cnn": "fashion-mnist", "resnet18": "cifar10"}
FORMS = {"published": {"alpha": 0.05, "beta": 0.5, "fingerprint": False}, "default": {}}
LEAKER = "client-00"


def wmdacc(folder, checkpoint, weights):
    """Of the marks that the checkpoint's round wrote, whether or not the tracer would find them."""
    kit, matches = owner(folder), []
    for name in next(each.uploads for each in history(folder).rounds if each.checkpoint == checkpoint):
        own = open_kit(ClientSecrets, folder / "clients" / name).secrets
        region = Region(kit.terms, np.array(own.positions), own.mark_key)
        matches.append(region.matches(weights, checkpoint.marks[name][-1]))
    return np.mean(matches) / kit.terms.marks.bits


def as_trained(folder):
    """A final copy's accuracy, and the mean WMdacc over the rounds, each in a model that was delivered."""
    past = history(folder)
    paths = {
        each.checkpoint: folder / "clients" / each.client / "received" / f"round-{each.round:04}.safetensors"
        for each in past.deliveries
        if each.round and each.checkpoint
    } | {past.head.number: final_copy(folder, LEAKER)}
    marks = [
        wmdacc(folder, past.checkpoints[n], safetensors.numpy.load_file(path)) for n, path in paths.items()
    ]
    return final_accuracy(folder, members=1), np.mean(marks)


def unmarked(folder):
    return accuracy(folder, plaintext_twin(folder)), None


def attacked(attack, strength, folder):
    weights = attack(folder, safetensors.numpy.load_file(final_copy(folder, LEAKER)), strength)
    return accuracy(folder, weights), wmdacc(folder, history(folder).head, weights)


def pruning(folder, weights, share):
    return prune(weights, share)


def fine_tuning(folder, weights, epochs):
    kit = owner(folder)
    attacker = Attacker(kit, open_evidence(folder), stored_config(kit.folder), LEAKER, 0)
    return attacker.fine_tune(weights, "sgd", epochs)


def remembered(path, measure):
    if not path.exists():
        path.write_text(json.dumps(measure(path.parent)))
    return json.loads(path.read_text())


class Experiments:
    """Each yields rows of a series' name, a setting, and for each seed an accuracy and a WMdacc."""

    def __init__(self, arguments):
        self.arguments = arguments

    def runs(self, form, rounds, seeds, table="task", key="partition", value="iid"):
        model, dataset = self.arguments.model, self.arguments.dataset or DATASETS[self.arguments.model]
        tables = {
            "task": {"model": model, "dataset": dataset},
            "federation": {"rounds": rounds},
            "training": {"precision": self.arguments.precision},
            "watermark": dict(FORMS[form]),
        }
        tables[table][key] = value
        name = f"paper-{model}-{Path(dataset).stem}-{self.arguments.precision}-{form}-{rounds}-{key}-{value}"
        return (federation(self.arguments, name, seed, **tables) for seed in range(seeds))

    def whole_runs(self, form, partition="iid"):
        return self.runs(form, self.arguments.rounds, self.arguments.seeds, value=partition)

    def fidelity(self, partition):
        for form in FORMS:
            yield row(form, partition, self.whole_runs(form, partition), as_trained)
        yield row("unmarked", partition, self.whole_runs("default", partition), unmarked)

    def sweep(self, table, key, values, forms=FORMS):
        rounds, seeds = self.arguments.sweep_rounds, self.arguments.sweep_seeds or self.arguments.seeds
        for form in forms:
            for value in values:
                yield row(form, value, self.runs(form, rounds, seeds, table, key, value), as_trained)

    def attack(self, attack, strengths):
        for form in FORMS:
            for strength in strengths:
                measure = partial(attacked, attack, strength)
                yield row(form, strength, self.whole_runs(form), measure, f"{attack.__name__}-{strength}")

    def all(self):
        return {
            "iid": self.fidelity("iid"),
            "labels": self.fidelity("labels"),
            "pruning": self.attack(pruning, [0.3, 0.5, 0.8, 0.9]),
            "fine-tuning": self.attack(fine_tuning, [10, 50]),
            "cycle-rounds": self.sweep("federation", "cycle-rounds", [1, 2, 5]),
            "alpha": self.sweep("watermark", "alpha", [0.001, 0.01, 0.1, 0.5], ["published"]),
            "beta": self.sweep("watermark", "beta", [0.1, 2, 20], ["published"]),
            "bits": self.sweep("watermark", "bits", [512, 4096]),
        }


def row(series, setting, runs, measure, name=None):
    figures = [remembered(run / f"{name or measure.__name__}.json", measure) for run in runs]
    accuracies, marks = zip(*figures, strict=True)
    return series, setting, accuracies, None if None in marks else marks


def plot(axes, name, rows):
    for column, (axis, measure) in enumerate(zip(axes, ("accuracy", "WMdacc"), strict=True), 2):
        for series in dict.fromkeys(row[0] for row in rows if row[column]):
            points = [(str(row[1]), row[column]) for row in rows if row[0] == series]
            means, deviations = ([each(values) for _, values in points] for each in (np.mean, np.std))
            axis.errorbar([value for value, _ in points], means, deviations, marker="o", label=series)
        axis.set(xlabel=name, ylabel=measure)
        axis.legend()


def main():
    options = parser(__doc__)
    options.set_defaults(seeds=3)
    options.add_argument("--model", choices=DATASETS, default="mlp")
    options.add_argument("--dataset", help="the paper's for this model if left out")
    options.add_argument("--precision", default="auto", help="as training.precision")
    options.add_argument("--rounds", type=int, default=30)
    options.add_argument("--sweep-rounds", type=int, default=10)
    options.add_argument("--sweep-seeds", type=int, help="as many as --seeds if left out")
    options.add_argument("--only", nargs="+", choices=Experiments(None).all(), help="experiments to run")
    arguments = options.parse_args()
    experiments = Experiments(arguments).all()
    names = arguments.only or list(experiments)
    figure = Figure((10, 2.6 * len(names)), layout="constrained")
    print("| Experiment | Setting | Form | Accuracy | WMdacc |\n|---|---|---|---|---|")
    for axes, name in zip(figure.subplots(len(names), 2, squeeze=False), names, strict=True):
        rows = []
        for series, setting, accuracies, marks in experiments[name]:
            read = spread(marks, 1, 3) if marks else ""
            print(f"| {name} | {setting} | {series} | {spread(accuracies)} | {read} |", flush=True)
            rows.append((series, setting, accuracies, marks))
        plot(axes, name, rows)
    figure.savefig(arguments.runs / f"paper-{arguments.model}.png")
    if not arguments.only:
        leaks_needed.main()


if __name__ == "__main__":
    main()
