import itertools
import logging

import numpy as np
import pytest
from sklearn.datasets import load_digits

from fedcip import probe as probe_with
from harness.leaks import served


@pytest.fixture(scope="session")
def pixels():
    return np.rint(load_digits().images[:400, None] * 255 / 16).astype(np.uint8)


@pytest.fixture(scope="session")
def model(federation):
    """The final copy of client-07."""
    return served(federation, "client-07").requires_grad_(False)


@pytest.fixture
def probe(federation, pixels, tmp_path):
    folders = (tmp_path / f"probing-{number}" for number in itertools.count())

    def run(suspect, **options):
        defaults = {
            "federation": federation,
            "data": pixels,
            "out": next(folders),
            "queries": 3000,
            "say": logging.info,
        }
        return probe_with(suspect, **(defaults | options))

    return run
