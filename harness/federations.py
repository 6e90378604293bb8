"""Small real federations, run in this process."""

import contextlib
import shutil

from flwr.app import MessageType

from fedcip.provisioning import provision
from fedcip.testing import round_of, run
from fedcip_common.config.loading import parse_settings
from fedcip_common.config.models import Config
from fedcip_common.kit.kits import OwnerSecrets, open_kit
from fedcip_tracer.audit import audit
from fedcip_tracer.evidence import open_scope

QUICK = {
    "federation": {"clients": 6, "rounds": 4, "cycle-rounds": 2, "join-timeout": 0.05},
    "training": {"epochs": 1, "learning-rate": 0.05, "batch-size": 32, "device": "cpu"},
    "simulation": {"keep-received": True},
}


def config(base=QUICK, **tables):
    """`base` with changes, such as `federation={"rounds": 2}`."""
    merged = {name: base.get(name, {}) | tables.get(name, {}) for name in base | tables}
    return parse_settings(Config, merged, "a test")


def make(folder, base=QUICK, after=None, **tables):
    provision(config(base, **tables), folder, after)
    return folder


class Crash(BaseException):
    """Raised by a `tamper` hook, it ends the server wherever it stands, as a kill would."""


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
