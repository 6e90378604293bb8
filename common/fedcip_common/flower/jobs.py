"""Starts a simulation's processes ahead of their job, so that they load while the caller makes the kits."""

import multiprocessing.forkserver
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fedcip_common.files import write_durably
from fedcip_common.flower.environment import flower_environment
from fedcip_common.schema import Schema
from fedcip_common.supervision import supervised

JOB_FILE = "job.json"
PRELOADED = ["fedcip_client.app", "fedcip_client.member", "fedcip_common.flower.engine", "torch._dynamo"]
"""Any optimiser imports the last."""
LONGEST_TMPDIR = 70
"""In bytes. The path of the forkserver's socket, which lies below it, may have 107."""


class Job(Schema):
    federation: str
    nodes: int
    workers: int
    cores_each: int
    gpus: tuple[str, ...] = ()
    """Dealt out to the workers, each of which sees one."""
    log: str | None = None
    """The file for all output. Without one it goes to the caller's standard error."""
    server_app: str = "fedcip_server.app:app"
    client_app: str = "fedcip_client.app:app"

    def take_output(self) -> None:
        if self.log:
            with Path(self.log).open("ab") as file:
                for stream in (1, 2):
                    os.dup2(file.fileno(), stream)


@contextmanager
def simulator() -> Iterator[Callable[[Job], subprocess.Popen[bytes]]]:
    """Yields what starts one job. No process outlasts the block."""
    scratch = Path(tempfile.mkdtemp(prefix="fedcip-"))
    environment = flower_environment() | {
        "FLWR_HOME": str(scratch),
        "TMPDIR": str(scratch) if len(bytes(scratch)) <= LONGEST_TMPDIR else "/tmp",
        "PYTHONUNBUFFERED": "1",
    }
    environment["PYTORCH_NVML_BASED_CUDA_CHECK"] = (
        "1"  # The other check would keep a forked process from CUDA.
    )
    environment["PYTHONPATH"] = os.pathsep.join(each or "." for each in sys.path)
    command = [sys.executable, "-P", "-c", f"import {__name__} as jobs; jobs.await_job()", str(scratch)]
    with supervised(command, environment, 2, scratch=scratch) as supervisor:

        def start(job: Job) -> subprocess.Popen[bytes]:
            if supervisor.poll() is not None:
                raise RuntimeError("The simulation's process failed to start. Its output is above.")
            write_durably(scratch / JOB_FILE, job.model_dump_json().encode())
            return supervisor

        yield start


def await_job() -> None:
    multiprocessing.set_forkserver_preload(PRELOADED)
    multiprocessing.forkserver.ensure_running()
    from fedcip_common.flower import engine  # Meanwhile, since both take a second or more.

    scratch = Path(sys.argv[1])
    while not (scratch / JOB_FILE).exists():
        time.sleep(0.02)
    (job := Job.model_validate_json((scratch / JOB_FILE).read_bytes())).take_output()
    engine.run_job(job, scratch)
