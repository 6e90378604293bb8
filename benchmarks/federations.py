"""The runs that several benchmarks share, and unmarked plaintext FedAvg to set beside them."""

import argparse
from pathlib import Path

import numpy as np
import safetensors.numpy

from fedcip.plaintext import Plaintext
from fedcip.provisioning import provision, stored_config
from fedcip.simulation import simulate
from fedcip.testing import seeded
from fedcip_common.kit.kits import client_folders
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


def _plaintext(folder):
    config = stored_config(folder / "owner")
    return Plaintext(federations.owner(folder), federations.history(folder), config, config.training.device)


def accuracy(folder, weights):
    """On the whole test set."""
    plain = _plaintext(folder)
    return plain.accuracy(weights, [plain.data(plain.terms.federation.clients[0], whole=True)[1]])


def final_accuracy(folder, members=10):
    """The mean over the members' final copies, fingerprints and all."""
    copies = [federations.final_copy(folder, each.name) for each in client_folders(folder)[:members]]
    return float(np.mean([accuracy(folder, safetensors.numpy.load_file(path)) for path in copies]))


def plaintext_twin(folder):
    """FedAvg with the run's first model, cohorts and batches, and no encryption, mark or fingerprint."""
    path = folder / "plaintext.safetensors"
    if not path.exists():
        safetensors.numpy.save_file(_plaintext(folder).fedavg(federations.history(folder)), path)
    return safetensors.numpy.load_file(path)


def spread(values, scale=100, digits=2):
    values = scale * np.array(values)
    return f"{values.mean():.{digits}f}" + (f" ± {values.std(ddof=1):.{digits}f}" if values.size > 1 else "")
