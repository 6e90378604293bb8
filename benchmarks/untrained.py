"""Real federations in which a small random change stands in for training, so that only our cost is left."""

import os

os.environ.setdefault(
    "OMP_WAIT_POLICY", "passive"
)  # Or torch's threads spin on after the pretended training.

import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from unittest.mock import patch

import numpy as np
import torch

from fedcip.provisioning import provision
from fedcip_client import training
from fedcip_common.ckks import pool
from harness import federations

SHAPES = {"mlp": (1, 28, 28), "cnn": (1, 28, 28), "resnet18": (3, 32, 32)}


def configure(folder, model, clients, cohort, rounds):
    """Settings with two random samples a client."""
    x = np.random.default_rng(0).random((2 * max(clients, 5), *SHAPES.get(model, (1, 8, 8))), np.float32)
    y = np.arange(len(x)) % 10
    np.savez(folder / "data.npz", x_train=x, y_train=y, x_test=x[:10], y_test=y[:10])
    return federations.config(
        {
            "task": {"model": model, "dataset": str(folder / "data.npz")},
            "federation": {"clients": clients, "fraction": cohort / clients, "rounds": rounds},
            "training": {"device": "cpu", "epochs": 1},
        }
    )


@dataclass
class Clock:
    """CPU seconds, with those of the helper processes, and wall seconds. Pretending to train is left out."""

    left_out: np.ndarray

    def now(self):
        stats = (Path(f"/proc/{helper.process.pid}/schedstat").read_text() for helper in pool._idle)
        helpers = sum(int(each.split()[0]) for each in stats) / 1e9
        return np.array([time.process_time() + helpers, time.perf_counter()]) - self.left_out


@contextmanager
def without_training():
    clock = Clock(np.zeros(2))

    def nudge(model, *_):
        start = clock.now()
        for parameter in model.parameters():
            parameter.data.add_(torch.rand_like(parameter).sub_(0.5), alpha=2e-3)
        clock.left_out += clock.now() - start

    with patch.object(training, "train", nudge), patch.object(training, "evaluate", lambda *_: {}):
        yield clock


class EnoughError(Exception):
    """Ends a run before its final copies."""


def time_rounds(model, clients, cohort, rounds, between=lambda layout: None):
    """The layout, and each round's cost after a first, in which members join. `between` precedes each."""
    costs, start = [], None
    with tempfile.TemporaryDirectory() as scratch, without_training() as clock, suppress(EnoughError):
        folder = Path(scratch, "federation")
        provision(configure(Path(scratch), model, clients, cohort, rounds + 1), folder)
        layout = federations.owner(folder).terms.layout

        def after_round(_, metrics):
            nonlocal start
            if start is not None:
                cpu, wall = clock.now() - start
                assert metrics.applied and not metrics.faults, metrics
                up, down = metrics.bytes_up / cohort, metrics.bytes_down / cohort
                costs.append({"cpu": cpu, "wall": wall, "up": up, "down": down})
            if len(costs) == rounds:
                raise EnoughError
            between(layout)
            start = clock.now()

        with patch("fedcip_server.strategy.append_metrics", after_round):
            federations.run(folder)
    return layout, costs


def medians(costs):
    return {key: median(each[key] for each in costs) for key in costs[0]}
