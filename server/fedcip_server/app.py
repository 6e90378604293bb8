"""The ServerApp, for simulation and deployment alike."""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp
from flwr.superlink.grid import HttpGrid
from flwr.superlink.grid.inmemory_grid import InMemoryGrid

from fedcip_common.errors import InputError, RunStoppedError
from fedcip_common.kits import ServerKit
from fedcip_common.progress import Status, write_status
from fedcip_server.courier import Pace
from fedcip_server.kit import open_server_kit
from fedcip_server.link import LinkGrid
from fedcip_server.strategy import EncryptedFedAvg

KIT_VARIABLE = "FEDCIP_SERVER_KIT"

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    folder = os.environ.get(KIT_VARIABLE) or Path(str(context.run_config["federation"]), "server")
    if isinstance(grid, HttpGrid):
        link = LinkGrid(grid)
        with contextlib.suppress(RunStoppedError):  # The status file has it, and the launcher reports it.
            serve(Path(folder), link)
            link.dismiss()
    else:
        serve(Path(folder), grid)


def serve(folder: Path, grid: Grid, say: Callable[[str], None] = print, pace: Pace | None = None) -> None:
    """Run the federation to its end. However that ends, the kit's status file says how."""
    with open_server_kit(folder) as kit:
        try:
            if isinstance(grid, InMemoryGrid):
                _require_simulated_nodes(kit, grid)
                pace = Pace(poll_seconds=0.01, in_flight=2 * len(os.sched_getaffinity(0)) + 2)
            EncryptedFedAvg(kit, pace or Pace(), say).start(grid)
        except Exception as error:
            status = Status(
                state="stopped" if isinstance(error, InputError) else "failed", message=str(error)
            )
            with contextlib.suppress(OSError):  # The error may be that the disk is full.
                write_status(folder, status)
            raise


def _require_simulated_nodes(kit: ServerKit, grid: Grid) -> None:
    """Simulated nodes appear at once or never, so a wrong number is not worth the usual wait."""
    needed, deadline = len(kit.terms.federation.clients), time.monotonic() + 20
    while (nodes := len(list(grid.get_node_ids()))) < needed:
        if time.monotonic() > deadline:
            raise InputError(
                f"Flower simulates {nodes} nodes, and the federation has {needed} clients. "
                f"Add --federation-config 'num-supernodes={needed}' to `flwr run`."
            )
        time.sleep(0.05)
