"""Starts runs through a SuperLink's control API, as `flwr run` does."""

import hashlib
import os
import socket
import time
from collections.abc import Callable

import httpx
from flwr.proto.control_pb2 import ListRunsRequest, StartRunRequest
from flwr.proto.fab_pb2 import Fab
from flwr.supercore.control import ControlHttpClient

from fedcip_common.flower.environment import LOOPBACK, SECRET_HEADER, no_proxy


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


class Control:
    """The control API of a SuperLink on this host."""

    def __init__(self, port: int, root_certificates: bytes | None = None, secret: bytes = b"") -> None:
        os.environ["no_proxy"] = no_proxy(LOOPBACK)
        self.client = ControlHttpClient.from_server_address(
            f"{LOOPBACK}:{port}",
            insecure=not root_certificates,
            root_certificates=root_certificates,
            interceptors=[],
        )
        self.client._client.headers[SECRET_HEADER] = secret.decode()

    def wait_until_up(self, is_alive: Callable[[], bool], patience: float = 120) -> None:
        deadline = time.monotonic() + patience
        while is_alive() and time.monotonic() < deadline:
            try:
                self.client.ListRuns(ListRunsRequest(limit=1))
                return
            except httpx.TransportError:
                time.sleep(0.05)
        raise RuntimeError("The SuperLink did not start.")

    def start_run(self, bundle: bytes) -> int:
        fab = Fab(hash_str=hashlib.sha256(bundle).hexdigest(), content=bundle)
        return int(self.client.StartRun(StartRunRequest(fab=fab)).run_id)
