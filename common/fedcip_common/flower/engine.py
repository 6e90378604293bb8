"""Flower's simulation runtime, on a pool of processes in place of Ray and with no SuperLink.

So nothing listens on any port, and the clients import torch once between them.
"""

import multiprocessing
import os
import pkgutil
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from queue import Queue

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.proto.task_pb2 import Task
from flwr.server.superlink.fleet.vce import vce_api
from flwr.server.superlink.fleet.vce.backend import Backend
from flwr.server.superlink.fleet.vce.metrics import VceMetrics
from flwr.server.superlink.linkstate import LinkStateFactory
from flwr.server.superlink.linkstate.in_memory_linkstate import RunRecord
from flwr.supercore.constant import FLWR_IN_MEMORY_DB_NAME, NOOP_FEDERATION_ID
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.supercore.run import Run
from flwr.superlink.federation import NoOpFederationManager
from flwr.superlink.grid import InMemoryGrid

from fedcip_common.flower.fab import app_manifest
from fedcip_common.flower.jobs import Job
from fedcip_common.flower.messages import pose_as_server_app


class _Pool(Backend):
    """A process that dies costs one message, and is replaced."""

    def __init__(self, job: Job) -> None:
        self._job, self._idle = job, Queue[tuple[int, Connection]]()

    def build(self, app_fn: Callable[[], ClientApp]) -> None:
        for number in range(self._job.workers):
            self._idle.put((number, self._start(number)))

    @property
    def num_workers(self) -> int:
        return self._job.workers

    def is_worker_idle(self) -> bool:
        return not self._idle.empty()

    def terminate(self) -> None:
        while not self._idle.empty():
            self._idle.get()[1].close()

    def process_message(self, message: Message, context: Context) -> tuple[Message, Context]:
        number, worker = self._idle.get()
        try:
            worker.send((message, context))
            answer: tuple[Message, Context] = worker.recv()
            return answer
        except EOFError, OSError:
            worker.close()
            worker = self._start(number)
            raise
        finally:
            self._idle.put((number, worker))

    def _start(self, number: int) -> Connection:
        """An executor of the standard library would leave its semaphores behind when it is killed."""
        processes = multiprocessing.get_context("forkserver")
        ours, theirs = processes.Pipe()
        with theirs:
            processes.Process(target=_work, args=(theirs, self._job, number)).start()
        return ours


def _work(pipe: Connection, job: Job, number: int) -> None:
    job.take_output()
    if job.gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = job.gpus[number % len(job.gpus)]
    pkgutil.resolve_name("torch:set_num_threads")(job.cores_each)
    multiprocessing.set_start_method(None, force=True)  # A user's DataLoader expects the platform's own.
    app = pkgutil.resolve_name(job.client_app)
    with suppress(EOFError):
        while True:
            message, context = pipe.recv()
            pipe.send((app(message, context), context))


def run_job(job: Job, scratch: Path) -> None:
    pose_as_server_app()
    run = Run.create_empty(run_id=1)
    run.primary_task_id, run.federation_id = 1, NOOP_FEDERATION_ID
    factory = LinkStateFactory(FLWR_IN_MEMORY_DB_NAME, NoOpFederationManager(), ObjectStoreFactory())
    state = vars(factory.state())
    state["run_ids"][1], state["task_store"][1] = RunRecord(run=run), Task(task_id=1, run_id=1)
    nodes = vce_api._register_nodes(job.nodes, factory)
    (scratch / "pyproject.toml").write_bytes(app_manifest(job.federation))
    contexts, is_over = vce_api._register_node_info_stores(nodes, run, str(scratch)), threading.Event()
    clients = ClientApp, lambda: _Pool(job), nodes, factory, contexts, is_over, VceMetrics()
    threading.Thread(target=vce_api.run_api, args=clients).start()
    try:
        (grid := InMemoryGrid(factory)).set_run(run)
        pkgutil.resolve_name(job.server_app)(
            grid, Context(1, 0, {}, RecordDict(), {"federation": job.federation})
        )
    finally:
        is_over.set()
