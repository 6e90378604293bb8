"""The runs that several benchmarks share, and unmarked plaintext FedAvg to set beside them."""

import argparse
from pathlib import Path

import numpy as np
import safetensors.numpy
import safetensors.torch

from fedcip.provisioning import provision
from fedcip.simulation import simulate
from fedcip.testing import seeded
from fedcip_client import training
from fedcip_client.member import batch_order
from fedcip_client.task import load_data, load_task, local_settings
from fedcip_client.weights import load_into, weights_of
from fedcip_common.kit.kits import FIXED_FILE, INITIAL_FILE, ClientSecrets, client_folders, open_kit
from harness import federations

NETWORKS = {
    "mlp": {"task": {"model": "mlp"}},
    "cnn-bn": {"task": {"model": "cnn-bn"}, "federation": {"rounds": 15}, "training": {"epochs": 1}},
}


def parser(description):
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--data-dir", default="/usr/share/datasets/fashion-mnist")
    result.add_argument("--runs", type=Path, default=Path("runs"), help="finished runs in it are used again")
    result.add_argument("--seeds", type=int, default=5)
    result.add_argument("--most-rounds", type=int, help="cuts every longer run short")
    return result


def federation(arguments, name, seed, engine=False, **tables):
    """A finished run on Fashion-MNIST: the defaults, but for `tables`. `engine` asks for Flower's."""
    base = {
        "task": {"dataset": "fashion-mnist", "data-dir": arguments.data_dir},
        "federation": {"seed": seed},
        "simulation": {"keep-received": True},
    }
    config = federations.config(base, **tables)
    return finished(config, arguments.runs / f"{name}-{seed}", arguments.most_rounds, engine)


def finished(config, folder, most_rounds=None, engine=False):
    if most_rounds and most_rounds < config.federation.rounds:
        shorter = config.federation.model_copy(update={"rounds": most_rounds})
        config = config.model_copy(update={"federation": shorter})
        folder = folder.with_name(f"{folder.name}-cut-{most_rounds}")  # Never to be taken for the whole run.
    if not (folder / "owner").exists() or not federations.history(folder).closing:
        if engine:
            simulate(config, folder, say=lambda line: None)
        else:
            with seeded(config.federation.seed):  # Runs of one seed share their first model and cohorts.
                provision(config, folder)
                federations.run(folder)
    return folder


def open_client(folder):
    kit = open_kit(ClientSecrets, folder)
    return kit, load_task(kit, local_settings(kit))


def accuracy(folder, weights):
    """On the whole test set."""
    kit, task = open_client(client_folders(folder)[0])
    test = load_data(kit.terms, local_settings(kit).model_copy(update={"share": None}), kit.secrets.name)[1]
    load_into(task.model, kit.terms.layout, weights, safetensors.torch.load_file(kit.folder / FIXED_FILE))
    return training.accuracy(task.model, test, task.hooks)


def final_accuracy(folder, members=10):
    """The mean over the members' final copies, fingerprints and all."""
    copies = [federations.final_copy(folder, each.name) for each in client_folders(folder)[:members]]
    return float(np.mean([accuracy(folder, safetensors.numpy.load_file(path)) for path in copies]))


def plaintext_twin(folder):
    """FedAvg with the run's first model, cohorts and batches, and no encryption, mark or fingerprint."""
    path = folder / "plaintext.safetensors"
    if not path.exists():
        weights = safetensors.numpy.load_file(folder / "owner" / INITIAL_FILE)
        for record in federations.history(folder).rounds:
            results = [_train(folder / "clients" / name, weights, record.round) for name in record.uploads]
            counts = [count for _, count in results]
            weights = {
                name: np.average([each[name] for each, _ in results], 0, counts).astype(np.float32)
                for name in results[0][0]
            }
        safetensors.numpy.save_file(weights, path)
    return safetensors.numpy.load_file(path)


def _train(folder, weights, round_number):
    kit, task = open_client(folder)
    terms = kit.terms
    load_into(task.model, terms.layout, weights, safetensors.torch.load_file(folder / FIXED_FILE))
    order = batch_order(terms.federation.seed, kit.secrets.name, round_number)
    training.train(task.model, task.train, terms.training, order, task.hooks)
    return weights_of(task.model, terms.layout), len(task.train)


def spread(values, scale=100, digits=2):
    values = scale * np.array(values)
    return f"{values.mean():.{digits}f}" + (f" ± {values.std(ddof=1):.{digits}f}" if values.size > 1 else "")
