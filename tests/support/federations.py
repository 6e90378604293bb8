"""Small real federations, run in this process."""

import contextlib
import shutil

from flwr.app import MessageType

from fedcip.provisioning import provision
from fedcip_common.config import Config
from fedcip_common.kits import OwnerSecrets, open_kit
from fedcip_common.settings import parse_settings
from fedcip_server.app import serve
from fedcip_server.courier import Pace
from fedcip_tracer.audit import audit
from fedcip_tracer.evidence import open_scope
from tests.support.grid import Crash, LocalGrid
from tests.support.tampering import round_of

QUICK = {
    "federation": {"clients": 6, "rounds": 4, "cycle-rounds": 2, "join-timeout": 0.05},
    "training": {"epochs": 1, "learning-rate": 0.05, "batch-size": 32, "device": "cpu"},
    "simulation": {"keep-received": True},
}


TINY = {"model": "tests.support.models:tiny"}


def config(base=QUICK, **tables):
    """`base` with changes, such as `federation={"rounds": 2}`."""
    merged = {name: base.get(name, {}) | tables.get(name, {}) for name in base | tables}
    return parse_settings(Config, merged, "a test")


def make(folder, base=QUICK, after=None, **tables):
    provision(config(base, **tables), folder, after)
    return folder


def run(folder, tamper=None, offline=(), say=lambda line: None):
    grid = LocalGrid(folder, tamper, offline)
    serve(folder / "server", grid, say, Pace(poll_seconds=0.001, in_flight=2))
    return grid


def trained(folder, base=QUICK, **tables):
    run(make(folder, base, **tables))
    return folder


def run_until(folder, number, tamper=None):
    """Kill the server as it sends the first delivery of this round. None stands for the final copies."""

    def crash(name, request, respond):
        if request.metadata.message_type != MessageType.QUERY and round_of(request) == number:
            raise Crash
        return tamper(name, request, respond) if tamper else respond(request)

    with contextlib.suppress(Crash):
        run(folder, crash)


def restore(backup, kit):
    shutil.rmtree(kit)
    shutil.copytree(backup, kit)


def owner(folder):
    return open_kit(OwnerSecrets, folder / "owner")


def history(folder):
    return owner(folder).read_ledger(folder / "server").history


def final_copy(folder, name):
    return folder / "clients" / name / "model.safetensors"


def received(folder, name):
    """The models that a client was sent for training, oldest first."""
    return sorted((folder / "clients" / name / "received").glob("*.safetensors"))


def trace(folder, *suspects):
    return audit(open_scope([folder]), suspects)
