import os

os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest

import fedcip_common  # noqa: F401  Switches Flower's telemetry off before any test imports it.


@pytest.fixture(scope="session")
def federation(tmp_path_factory):
    """A finished run with the default watermark, shared by tests that only read it."""
    from tests.support.federations import trained

    return trained(
        tmp_path_factory.mktemp("federation"), federation={"clients": 10, "rounds": 8}, training={"epochs": 3}
    )


@pytest.fixture(scope="session")
def marks_only(tmp_path_factory):
    """The same without fingerprints, and with more cycles."""
    from tests.support.federations import trained

    return trained(
        tmp_path_factory.mktemp("marks-only"),
        federation={"clients": 10, "rounds": 12, "cycle-rounds": 1},
        watermark={"fingerprint": False},
    )


@pytest.fixture
def fedcip(capsys):
    """Runs a command in this process, checks its exit status, and returns what it printed."""
    from fedcip.cli import run

    def command(*arguments, expect=0):
        status = run(list(map(str, arguments)))
        printed = "".join(capsys.readouterr())
        assert status == expect, printed
        return printed

    return command
