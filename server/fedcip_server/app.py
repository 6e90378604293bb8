"""The ServerApp, for simulation and deployment alike."""

import contextlib
import os
import time
from pathlib import Path
from typing import Literal

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedcip_common.errors import InputError, RunStoppedError
from fedcip_common.flower.environment import KIT_VARIABLE
from fedcip_common.flower.grid import deployed, is_simulated
from fedcip_common.kit.kits import ServerKit
from fedcip_common.kit.progress import Status, write_status
from fedcip_common.logs import show_logs
from fedcip_server.kit import open_server_kit
from fedcip_server.messaging import Polling
from fedcip_server.strategy import EncryptedFedAvg

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    folder = Path(os.environ.get(KIT_VARIABLE) or Path(str(context.run_config["federation"]), "server"))
    show_logs(with_time=not is_simulated(grid))
    if own := deployed(grid):
        with contextlib.suppress(RunStoppedError):  # The status file has it, and the launcher reports it.
            serve(folder, own)
            own.dismiss()
    else:
        serve(folder, grid)


def serve(folder: Path, grid: Grid, polling: Polling | None = None) -> None:
    """Run the federation to its end. However that ends, the kit's status file says how."""
    with open_server_kit(folder) as kit:
        try:
            if is_simulated(grid):
                _require_simulated_nodes(kit, grid)
                polling = Polling(poll_seconds=0.01, in_flight=2 * len(os.sched_getaffinity(0)) + 2)
            EncryptedFedAvg(kit, polling or Polling()).start(grid)
        except Exception as error:
            state: Literal["stopped", "failed"] = "stopped" if isinstance(error, InputError) else "failed"
            with contextlib.suppress(OSError):  # The error may be that the disk is full.
                write_status(folder, Status(state=state, message=str(error)))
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
