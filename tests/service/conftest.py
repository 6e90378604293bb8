import shutil
from types import SimpleNamespace

import pytest

from fedcip.testing import round_of, run
from harness.federations import Crash, make
from harness.service import hand_over, in_thread
from tests.support.models import TINY


@pytest.fixture
def tracer(federation, tmp_path):
    with in_thread(federation, tmp_path / "store") as tracer:
        yield tracer


@pytest.fixture(scope="session")
def shared(federation, tmp_path_factory):
    """For tests that do not mind what others have left in the store."""
    with in_thread(federation, tmp_path_factory.mktemp("store"), upload_limit=2**22) as tracer:
        yield tracer


@pytest.fixture(scope="session")
def story(tmp_path_factory):
    """A run's hand-over from its second round, its last one, and that of a rival run from the same start."""
    root = tmp_path_factory.mktemp("story")
    folder = make(root / "run", task=TINY, federation={"rounds": 5, "cycle-rounds": 1})
    rival = shutil.copytree(folder, root / "rival")

    def crash(name, request, respond):
        if round_of(request) == 2:
            raise Crash
        return respond(request)

    with pytest.raises(Crash):
        run(folder, crash)
    early = hand_over(folder, root / "early")
    run(folder)
    run(rival, offline=["client-00"])
    return SimpleNamespace(
        folder=folder, owner=folder / "owner", early=early, late=folder / "server", fork=rival / "server"
    )
