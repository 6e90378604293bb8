"""The FedCIP paper's experiments, with plots: python -m benchmarks.paper --model mlp --data-dir MNIST

Each runs under the published equations and under the default, except the sweeps of alpha and beta.
"""

import numpy as np
import safetensors.numpy
from matplotlib.figure import Figure

from benchmarks import leaks_needed
from benchmarks.federations import accuracy, federation, final_accuracy, parser, plaintext_twin, spread
from fedcip.attacks.edits import prune
from fedcip.attacks.workshop import Workshop
from fedcip.provisioning import stored_config
from fedcip_client.ffwm import Region
from fedcip_common.kits import ClientSecrets, open_kit
from fedcip_tracer.evidence import open_evidence
from tests.support.federations import final_copy, history, owner

DATASETS = {"mlp": "mnist", "cnn": "fashion-mnist", "resnet18": "cifar10"}
FORMS = {"published": {"alpha": 0.05, "beta": 0.5, "fingerprint": False}, "default": {}}
SWEEPS = {
    "cycle-rounds": ("federation", [1, 2, 5]),
    "alpha": ("watermark", [0.001, 0.01, 0.1, 0.5]),
    "beta": ("watermark", [0.1, 2, 20]),
    "bits": ("watermark", [512, 4096]),
}


def wmdacc(folder, checkpoint, weights):
    """Of the marks that the checkpoint's round wrote, whether or not the tracer would find them."""
    kit, matches = owner(folder), []
    for name in next(each.uploads for each in history(folder).rounds if each.checkpoint == checkpoint):
        own = open_kit(ClientSecrets, folder / "clients" / name).secrets
        region = Region(kit.terms, np.array(own.positions), own.mark_key)
        matches.append(region.matches(weights, checkpoint.marks[name][-1]))
    return np.mean(matches) / kit.terms.marks.bits


def mean_wmdacc(folder):
    """Over the rounds, in a model that was delivered."""
    past = history(folder)
    paths = {
        each.checkpoint: folder / "clients" / each.client / "received" / f"round-{each.round:04}.safetensors"
        for each in past.deliveries
        if each.round and each.checkpoint
    }
    return np.mean(
        [wmdacc(folder, past.checkpoints[n], safetensors.numpy.load_file(path)) for n, path in paths.items()]
    )


class Experiments:
    """Each yields rows of a series' name, a setting, and for each seed an accuracy and a WMdacc."""

    def __init__(self, arguments):
        self.arguments = arguments

    def runs(self, form, rounds, table="task", key="partition", value="iid"):
        model = self.arguments.model
        tables = {
            "task": {"model": model, "dataset": self.arguments.dataset or DATASETS[model]},
            "federation": {"rounds": rounds},
            "watermark": dict(FORMS[form]),
        }
        tables[table][key] = value
        name = f"paper-{model}-{tables['task']['dataset']}-{form}-{rounds}-{key}-{value}"
        return [federation(self.arguments, name, seed, **tables) for seed in range(self.arguments.seeds)]

    def fidelity(self):
        for partition in ("iid", "labels"):
            for form in FORMS:
                runs = self.runs(form, self.arguments.rounds, value=partition)
                yield form, partition, list(map(final_accuracy, runs)), list(map(mean_wmdacc, runs))
                yield (
                    f"{form}, unmarked",
                    partition,
                    [accuracy(run, plaintext_twin(run)) for run in runs],
                    None,
                )

    def sweep(self, key):
        table, values = SWEEPS[key]
        for form in ["published"] if key in ("alpha", "beta") else FORMS:
            for value in values:
                runs = self.runs(form, self.arguments.sweep_rounds, table, key, value)
                yield form, value, list(map(final_accuracy, runs)), list(map(mean_wmdacc, runs))

    def attacked(self, values, attack):
        for form in FORMS:
            runs = self.runs(form, self.arguments.rounds)
            for value in values:
                copies = [
                    attack(run, safetensors.numpy.load_file(final_copy(run, "client-00")), value)
                    for run in runs
                ]
                pairs = list(zip(runs, copies, strict=True))
                marks = [wmdacc(run, history(run).head, weights) for run, weights in pairs]
                yield form, value, [accuracy(*pair) for pair in pairs], marks

    def all(self):
        yield "partition", self.fidelity()
        yield from ((key, self.sweep(key)) for key in SWEEPS)
        yield "pruned", self.attacked([0.3, 0.5, 0.8, 0.9], lambda run, weights, share: prune(weights, share))
        yield "epochs of fine-tuning", self.attacked([10, 50], fine_tune)


def fine_tune(folder, weights, epochs):
    kit = owner(folder)
    return Workshop(kit, open_evidence(folder), stored_config(kit.folder), "client-00", 0).fine_tune(
        weights, "sgd", epochs
    )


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
    options.add_argument("--model", choices=DATASETS, default="mlp")
    options.add_argument("--dataset", help="the paper's for this model if left out")
    options.add_argument("--rounds", type=int, default=30)
    options.add_argument("--sweep-rounds", type=int, default=30)
    arguments = options.parse_args()
    experiments, figure = list(Experiments(arguments).all()), Figure((10, 20), layout="constrained")
    print("| Experiment | Setting | Form | Accuracy | WMdacc |\n|---|---|---|---|---|")
    for axes, (name, results) in zip(figure.subplots(len(experiments), 2), experiments, strict=True):
        rows = []
        for series, value, accuracies, marks in results:
            read = spread(marks, 1, 3) if marks else ""
            print(f"| {name} | {value} | {series} | {spread(accuracies)} | {read} |")
            rows.append((series, value, accuracies, marks))
        plot(axes, name, rows)
    figure.savefig(arguments.runs / f"paper-{arguments.model}.png")
    leaks_needed.main()


if __name__ == "__main__":
    main()
