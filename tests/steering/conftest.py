import pytest

import fedcip
from tests.steering import own
from tests.support.models import one_block

SMALL = {"model": one_block, "clients": 3, "rounds": 3, "cycle_rounds": 2, "epochs": 1, "join_timeout": 0.05}
SMALL |= {"learning_rate": 0.05, "batch_size": 32, "device": "cpu", "keep_received": True}


@pytest.fixture
def make(tmp_path):
    """The folder of a small federation that has not run."""
    return lambda name="run", **settings: fedcip.init(tmp_path / name, **SMALL | settings).folder


@pytest.fixture(autouse=True)
def unscripted():
    own.seen.clear()
    own.script.clear()
