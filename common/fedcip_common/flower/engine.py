"""Flower's simulation engine with no SuperLink, so that nothing listens but Ray, which asks for a token."""

import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from fedcip_common.flower.environment import flower_environment, prepare_home, private_environment
from fedcip_common.flower.fab import app_manifest
from fedcip_common.schema import Schema
from fedcip_common.supervision import supervised


class Job(Schema):
    federation: str
    nodes: int
    workers: int
    cores_each: int
    gpus_each: float
    server_app: str = "fedcip_server.app:app"
    client_app: str = "fedcip_client.app:app"


@contextmanager
def running_engine(job: Job, log: IO[bytes], locks: Sequence[int] = ()) -> Iterator[subprocess.Popen[bytes]]:
    # Ray keeps sockets here, and a socket's path may have 107 bytes at most.
    prepare_home(home := Path(tempfile.mkdtemp(prefix="fedcip-", dir="/tmp")))
    environment = flower_environment() | private_environment(home)
    environment |= {
        "RAY_TMPDIR": str(home),
        "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
        "PYTHONUNBUFFERED": "1",
    }
    environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    environment.pop("RAY_ADDRESS", None)
    command = [sys.executable, "-P", "-m", __name__, job.model_dump_json()]
    with supervised(command, environment, log, scratch=home, locks=locks) as supervisor:
        yield supervisor


def _run(job: Job) -> None:
    from flwr.app import Context, RecordDict
    from flwr.simulation.run_simulation import _run_simulation
    from flwr.supercore.constant import NOOP_FEDERATION_ID
    from flwr.supercore.run import Run
    from flwr.supercore.telemetry import EventType

    from fedcip_common.flower.messages import pose_as_server_app

    pose_as_server_app()
    run = Run.create_empty(run_id=1)
    run.primary_task_id, run.federation_id = 1, NOOP_FEDERATION_ID
    (app := Path.home() / "app").mkdir()
    (app / "pyproject.toml").write_bytes(app_manifest(job.federation))
    _run_simulation(
        job.nodes,
        EventType.PYTHON_API_RUN_SIMULATION_LEAVE,
        backend_config={
            "init_args": {"num_cpus": job.workers * job.cores_each},
            "client_resources": {"num_cpus": job.cores_each, "num_gpus": job.gpus_each},
        },
        client_app_attr=job.client_app,
        server_app_attr=job.server_app,
        server_app_context=Context(1, 0, {}, RecordDict(), {"federation": job.federation}),
        app_dir=str(app),
        is_app=True,
        run=run,
    )


if __name__ == "__main__":
    _run(Job.model_validate_json(sys.argv[1]))
