import logging
import os
import shutil
from contextlib import nullcontext

os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest

from fedcip_common.logs import PACKAGES  # This also switches Flower's telemetry off, before any import.
from fedcip_common.randomness import seeded

SEED = os.environ.get("FEDCIP_TEST_SEED", "0")
"""Each test and each shared fixture draws from this and its own name, so order changes nothing."""


def pytest_report_header():
    return f"FEDCIP_TEST_SEED={SEED}"


class SeededFixtures:
    """A plugin, since this file's own hooks are not called for the session's fixtures."""

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef, request):
        if fixturedef.scope == "function":
            return (yield)
        with seeded(f"{SEED}/{request.node.nodeid}/{fixturedef.argname}"):
            return (yield)


def pytest_configure(config):
    config.pluginmanager.register(SeededFixtures())


@pytest.fixture(autouse=True)
def replayable(request):
    from fedcip_client.seeding import seed_all

    with nullcontext() if "unseeded" in request.keywords else seeded(f"{SEED}/{request.node.nodeid}"):
        seed_all()
        yield
    for name in PACKAGES:  # A command that ran in this process may have had them print.
        logging.getLogger(name).handlers.clear()


@pytest.fixture(scope="session")
def federation(tmp_path_factory):
    """A finished run with the default watermark, shared by tests that only read it."""
    from harness.federations import trained

    return trained(
        tmp_path_factory.mktemp("federation"), federation={"clients": 10, "rounds": 8}, training={"epochs": 3}
    )


@pytest.fixture(scope="session")
def marks_only(tmp_path_factory):
    """The same without fingerprints, and with more cycles."""
    from harness.federations import trained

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


@pytest.fixture(scope="session")
def caddy():
    if not shutil.which("caddy"):
        pytest.skip("needs Caddy: apt-get install caddy")
