"""One life of the SuperLink: its empty state, the nodes that it admits, and the run's ServerApp.

No SuperExec runs. The one ServerApp is started here, so nothing else that is submitted is ever executed.
"""

import secrets
import shutil
import subprocess
import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from flwr.proto.control_pb2 import RegisterNodeRequest, UnregisterNodeRequest
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.interceptors import SuperExecAuthHttpInterceptor
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.runtime import RuntimeHttpClient

from fedcip_common.flower.control import Control
from fedcip_common.flower.environment import KIT_VARIABLE, LOOPBACK, flower_environment
from fedcip_common.flower.fab import app_bundle
from fedcip_common.kit.credentials import CA_FILE, CERTIFICATE_FILE, KEY_FILE, node_public_key
from fedcip_common.supervision import supervised

LINK_FOLDER = "link"
"""In the server's kit. Nothing in it outlives the SuperLink: the ledger is the only state."""


class SuperLink:
    def __init__(self, kit: Path, host: str, port: int, lock: int, stack: ExitStack) -> None:
        self._kit, self._lock, self._stack = kit, lock, stack
        self._address, self._ca = f"{LOOPBACK}:{port}", (kit / CA_FILE).read_bytes()
        self._secret = secrets.token_hex(32).encode()
        self._control = Control(port, self._ca, self._secret)
        stack.callback(self._control.client.close)
        self._nodes: dict[bytes, int] = {}
        self.process = self._start(
            *(sys.executable, "-P", "-m", "fedcip_common.flower.gate"),
            f"--host={host}",
            f"--port={port}",
            f"--ssl-ca-certfile={kit / CA_FILE}",
            f"--ssl-certfile={kit / CERTIFICATE_FILE}",
            f"--ssl-keyfile={kit / KEY_FILE}",
            "--enable-supernode-auth",
            "--isolation=process",
            f"--superexec-auth-secret-file={self._write('secret', self._secret)}",
        )
        self._control.wait_until_up(lambda: self.process.poll() is None)

    def admit(self, keys: Collection[bytes]) -> None:
        """Register the nodes with these keys, and unregister all others."""
        client = self._control.client
        for key in self._nodes.keys() - keys:
            client.UnregisterNode(UnregisterNodeRequest(node_id=self._nodes.pop(key)))
        for key in set(keys) - self._nodes.keys():
            request = RegisterNodeRequest(public_key=public_key_to_bytes(node_public_key(key)))
            self._nodes[key] = client.RegisterNode(request).node_id

    def claim_run(self) -> str:
        """Submit the app, and return the token with which its ServerApp logs in."""
        run = self._control.start_run(app_bundle())
        login = SuperExecAuthHttpInterceptor(
            master_secret=self._secret, protected_methods={"/flwr.proto.Runtime/AcquireTask"}
        )
        with RuntimeHttpClient.from_server_address(self._address, False, self._ca, [login]) as runtime:
            claim = runtime.AcquireTask(AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP]))
        if claim.task.run_id != run:
            raise RuntimeError("Someone else has submitted a run to the SuperLink.")
        return claim.token

    def start_server_app(self) -> subprocess.Popen[bytes]:
        return self._start(
            "flwr-serverapp",
            f"--runtime-api-address={self._address}",
            f"--root-certificates={self._kit / CA_FILE}",
            f"--token-file={self._write('token', self.claim_run().encode())}",
        )

    def _write(self, name: str, content: bytes) -> Path:
        path = self._kit / LINK_FOLDER / name
        path.write_bytes(content)
        return path

    def _start(self, *command: str) -> subprocess.Popen[bytes]:
        folder = self._kit / LINK_FOLDER
        # With an arena for each of Flower's threads, memory that one has freed is lost to the others.
        environment = {"FLWR_LOG_LEVEL": "ERROR", "MALLOC_ARENA_MAX": "1"} | flower_environment()
        environment |= {"FLWR_HOME": str(folder), KIT_VARIABLE: str(self._kit), "PYTHONUNBUFFERED": "1"}
        return self._stack.enter_context(
            supervised(command, environment, None, locks=[self._lock], cwd=folder)
        )


@contextmanager
def running_superlink(kit: Path, host: str, port: int, lock: int) -> Iterator[SuperLink]:
    """`lock` is held until the SuperLink and the ServerApp have ended, even if this process is killed."""
    with ExitStack() as stack:
        stack.callback(clear_link_folder, kit)
        (kit / LINK_FOLDER).mkdir(0o700)
        yield SuperLink(kit, host, port, lock, stack)


def clear_link_folder(kit: Path) -> None:
    shutil.rmtree(kit / LINK_FOLDER, ignore_errors=True)
