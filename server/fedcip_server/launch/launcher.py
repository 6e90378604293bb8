"""Runs a federation's server from its kit, and starts it again from the ledger whenever a part of it dies."""

import contextlib
import logging
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import httpx

from fedcip_common.config.models import split_address
from fedcip_common.errors import InputError, RunStoppedError
from fedcip_common.files import locked
from fedcip_common.flower.control import free_port
from fedcip_common.flower.environment import LOOPBACK
from fedcip_common.flower.superlink import clear_link_folder, running_superlink
from fedcip_common.kit import liveness
from fedcip_common.kit.credentials import CONTACT_FILE, read_contact
from fedcip_common.kit.kits import ServerKit, ServerSecrets, open_kit
from fedcip_common.kit.progress import Status, read_status, write_status
from fedcip_common.ledger.orders import orders_stamp, read_orders, with_membership_orders
from fedcip_common.supervision import supervised
from fedcip_server.kit import open_server_kit
from fedcip_server.launch.mirror import Mirror
from fedcip_server.launch.proxy import LISTEN_VARIABLE, PROXY_FILE, SUPERLINK_VARIABLE, write_proxy_config
from fedcip_server.recovery import compare_with_handovers

POLL_SECONDS = 0.5
LONGEST_PAUSE = 30
LITTLE_SPACE = 64 * 10**6

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServerOptions:
    listen: str | None = None
    """Where Caddy listens. By default, on every interface at the federation's port."""
    behind_proxy: int | None = None
    """Start no Caddy, and have the SuperLink itself listen on this port of every interface."""
    handover: Path | None = None
    hold: bool = False


def run_server(folder: Path, options: ServerOptions) -> None:
    """Returns when the run is complete. Raises RunStoppedError if someone must act."""
    kit = open_kit(ServerSecrets, folder.resolve())
    read_contact(kit.folder)
    # The ServerApp locks the kit itself, so the launcher locks a file in it.
    with locked(kit.folder / CONTACT_FILE, f"Another server is running on the kit {folder}.") as lock:
        try:
            _Server(kit, options, lock).run()
        finally:
            liveness.stop(kit.folder)


class _Server:
    def __init__(self, kit: ServerKit, options: ServerOptions, lock: int) -> None:
        self._kit, self._folder, self._options = kit, kit.folder, options
        self._lock = lock
        self._mirror = options.handover and Mirror(kit, options.handover)

    def run(self) -> None:
        clear_link_folder(self._folder)
        with open_server_kit(self._folder):
            compare_with_handovers(self._kit, filter(None, [self._options.handover]))
            is_complete = self._kit.read_ledger(self._folder).history.is_complete
        self._tend()
        if is_complete:
            logger.info("The run is complete already.")
            return
        stamp = orders_stamp(self._folder)  # Before the run, since an order may come just as it stops.
        while message := self._run_through_faults().message:
            if not self._options.hold:
                raise RunStoppedError(message)
            logger.info(f"Stopped: {message}\nHolding until an order comes, or the server is restarted.")
            liveness.stop(self._folder)
            while stamp == (stamp := orders_stamp(self._folder)):
                time.sleep(POLL_SECONDS)
                self._tend()
        logger.info("The run is complete, and the ledger is closed.")

    def _run_through_faults(self) -> Status:
        pause = 1
        while True:
            started = time.monotonic()
            try:
                cause = self._run_once()
            except (OSError, RuntimeError, httpx.HTTPError) as error:
                cause = f"{str(error).rstrip('.')}."
            self._tend()
            status = read_status(self._folder)
            if status and status.state in ("finished", "stopped") and cause is None:
                return status
            pause = 1 if time.monotonic() > started + LONGEST_PAUSE else min(2 * pause, LONGEST_PAUSE)
            failure = status.message if status and status.state == "failed" else ""
            self._report_fault(cause or f"The ServerApp ended. {failure}".strip(), pause)
            time.sleep(pause)

    def _run_once(self) -> str | None:
        """Returns when a part has ended: None for the ServerApp, whose status says why, or else the cause."""
        write_status(self._folder, Status(state="waiting"))
        host, port = LOOPBACK, free_port()
        with contextlib.ExitStack() as stack:
            parts = {}
            if self._options.behind_proxy:
                host, port = "0.0.0.0", self._options.behind_proxy
                _require_free(host, port)
            else:
                parts["The proxy"] = stack.enter_context(self._proxy(port))
            link = stack.enter_context(running_superlink(self._folder, host, port, self._lock))
            parts["The SuperLink"] = link.process
            stamp = orders_stamp(self._folder)
            link.admit(self._node_keys())
            app, is_full = link.start_server_app(), False
            while app.poll() is None:
                if ended := [name for name, process in parts.items() if process.poll() is not None]:
                    return f"{ended[0]} ended."
                if is_full != (is_full := bool(space := self._little_space())) and is_full:
                    logger.info(f"Uploads may have to wait.{space}")
                liveness.beat(self._folder)
                self._tend()
                if stamp != (stamp := orders_stamp(self._folder)):
                    link.admit(self._node_keys())
                time.sleep(POLL_SECONDS)
        return None

    @contextlib.contextmanager
    def _proxy(self, superlink_port: int) -> Iterator[subprocess.Popen[bytes]]:
        if not shutil.which("caddy"):
            raise InputError("The server needs Caddy, its reverse proxy, and there is no `caddy` on PATH.")
        listen = self._options.listen or f":{split_address(read_contact(self._folder).server)[1]}"
        _require_free(*split_address(listen, any_host=True))
        home = tempfile.mkdtemp(prefix="fedcip-caddy-")
        environment = {
            "PATH": os.environ.get("PATH", os.defpath),
            "HOME": home,
            LISTEN_VARIABLE: listen,
            SUPERLINK_VARIABLE: f"{LOOPBACK}:{superlink_port}",
        }
        write_proxy_config(self._folder, config := Path(home, PROXY_FILE))
        command = ["caddy", "run", "--config", str(config)]
        with supervised(command, environment, None, scratch=Path(home), locks=[self._lock]) as caddy:
            logger.info(f"Members can connect at {listen}.")
            yield caddy

    def _node_keys(self) -> list[bytes]:
        """An order admits or shuts out a node at once, even in the middle of a round."""
        orders = read_orders(self._folder, self._kit.terms.owner_key)
        history = with_membership_orders(self._kit.read_ledger(self._folder).history, orders)
        return [key for name in history.active if (key := history.keys_of(name).node_key)]

    def _tend(self) -> None:
        if self._mirror:
            self._mirror.update()

    def _little_space(self) -> str:
        free = shutil.disk_usage(self._folder).free
        return f" The kit's disk has {free / 1e6:.0f} MB free." * (free < LITTLE_SPACE)

    def _report_fault(self, cause: str, pause: int) -> None:
        cause += self._little_space()
        logger.info(f"Fault: {cause} Resuming from the ledger in {pause} s.")
        with contextlib.suppress(OSError):
            write_status(self._folder, Status(state="failed", message=cause))


def _require_free(host: str, port: int) -> None:
    """No restart would cure this."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise InputError(f"Cannot listen at {host}:{port}: {error.strerror}.") from error
