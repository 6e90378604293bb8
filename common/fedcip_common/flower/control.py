"""Starts and watches runs through a SuperLink's control API, as `flwr run` and `flwr list` do."""

import hashlib
import os
import socket
import sysconfig
import time
from collections.abc import Callable, Iterator

import httpx
from flwr.proto.control_pb2 import ListRunsRequest, StartRunRequest, StreamLogsRequest
from flwr.proto.fab_pb2 import Fab
from flwr.proto.federation_config_pb2 import SimulationConfig
from flwr.supercore.control import ControlHttpClient

from fedcip_common.flower.environment import no_proxy

__all__ = ["LOOPBACK", "Control", "SimulationConfig", "flower_environment", "free_port"]

LOOPBACK = "127.0.0.1"


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


def flower_environment() -> dict[str, str]:
    """Flower starts its parts by name, and they must reach each other without a proxy."""
    return os.environ | {
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]),
        "no_proxy": no_proxy(LOOPBACK),
        "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.2",
    }


class Control:
    """The control API of a SuperLink on this host."""

    def __init__(self, port: int, root_certificates: bytes | None = None) -> None:
        os.environ["no_proxy"] = no_proxy(LOOPBACK)
        self.client = ControlHttpClient.from_server_address(
            f"{LOOPBACK}:{port}",
            insecure=not root_certificates,
            root_certificates=root_certificates,
            interceptors=[],
        )

    def wait_until_up(self, is_alive: Callable[[], bool], patience: float = 120) -> None:
        deadline = time.monotonic() + patience
        while is_alive() and time.monotonic() < deadline:
            try:
                self.client.ListRuns(ListRunsRequest(limit=1))
                return
            except httpx.TransportError:
                time.sleep(0.05)
        raise RuntimeError("The SuperLink did not start.")

    def start_run(self, bundle: bytes, simulation: SimulationConfig | None = None) -> int:
        fab = Fab(hash_str=hashlib.sha256(bundle).hexdigest(), content=bundle)
        request = StartRunRequest(fab=fab, override_federation_config=simulation)
        return int(self.client.StartRun(request).run_id)

    def outcome(self, run: int) -> str | None:
        """How the run ended, or None while it goes on."""
        status = self.client.ListRuns(ListRunsRequest(run_id=run)).run_dict[run].status
        return f"{status.sub_status} {status.details}".strip() if status.status == "finished" else None

    def logs(self, run: int) -> Iterator[str]:
        """The run's output as it comes, until the run or the SuperLink ends."""
        after = 0.0
        while True:
            try:
                for part in self.client.StreamLogs(StreamLogsRequest(run_id=run, after_timestamp=after)):
                    after = part.latest_timestamp or after
                    yield part.log_output
                return
            except httpx.TimeoutException:
                continue
            except httpx.HTTPError:
                return
