"""Runs a federation on Flower's simulation engine, through a SuperLink that lives as long as the call."""

import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from fedcip.owner.amendment import amend
from fedcip.provisioning import provisioned
from fedcip_common.config.models import Config
from fedcip_common.config.schedule import cohort_size
from fedcip_common.errors import RunStoppedError
from fedcip_common.flower.control import LOOPBACK, Control, SimulationConfig, flower_environment, free_port
from fedcip_common.flower.environment import prepare_home, private_environment
from fedcip_common.flower.fab import app_bundle, write_flower_files
from fedcip_common.kit.handover import find_handovers
from fedcip_common.kit.kits import LOG_FILE, client_folders
from fedcip_common.kit.progress import METRICS_FILE, STATUS_FILE, read_metrics, read_status
from fedcip_common.progress_bars import bar
from fedcip_common.supervision import supervised
from fedcip_server.kit import open_server_kit
from fedcip_server.recovery import compare_with_handovers, fetch_orders

Say = Callable[[str], None]


def simulate(
    config: Config, out: Path, say: Say = print, verbose: bool = False, after: Path | None = None
) -> None:
    """Provision `out` if it is new, and run the federation in it from wherever it stands to its end.

    Settings that differ from its own are an amendment.
    """
    with provisioned(config, out, after, may_differ=True) as lock:
        server = out / "server"
        if (amendment := amend(config, out)).changed:
            say(amendment.describe())
        write_flower_files(out, out)  # The folder may have been moved.
        with open_server_kit(server) as kit:
            compare_with_handovers(kit, find_handovers(out))
            fetch_orders(kit, out / "owner")
            history = kit.read_ledger(server).history
            (server / STATUS_FILE).unlink(missing_ok=True)
        if history.is_complete:
            say(f"The run in {out} is complete already.")
            return
        if history.done:
            say(f"Resuming after round {history.done}.")
        started = time.time()
        log = (out / "flower" / "simulation.log").open("wb", buffering=0)
        with log, superlink(sys.stderr.buffer if verbose else log, [lock]) as start:
            control, run = start(app_bundle(str(out.resolve())), resources(config, out))
            outcome = _follow(control, run, server, history.done, config.federation.rounds, say)

        status = read_status(server)
        if status is None or status.state not in ("finished", "stopped"):
            raise RuntimeError(f"The simulation ended early: {outcome}. Flower's output is in {log.name}.")
        if status.message:
            raise RunStoppedError(status.message + _client_complaint(out, started))
        history = kit.read_ledger(server).history
        if history.final and (number := history.round_of[history.final.number]) != config.federation.rounds:
            say(
                "The final copies are of the model of round "
                f"{number}{', the best' * (history.final.number == history.best)}."
            )


@contextmanager
def superlink(
    log: BinaryIO, locks: Sequence[int] = ()
) -> Iterator[Callable[[bytes, SimulationConfig], tuple[Control, int]]]:
    """Yields what starts a run. The SuperLink comes up while the caller prepares one."""
    # Ray keeps sockets here, and a socket's path may have 107 bytes at most.
    home = Path(tempfile.mkdtemp(prefix="fedcip-", dir="/tmp"))
    port = free_port()
    command = ["flower-superlink", "--insecure", "--simulation", "--host", LOOPBACK, "--port", str(port)]
    environment = flower_environment() | private_environment(home)
    environment |= {"RAY_TMPDIR": str(home), "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
    environment.pop("RAY_ADDRESS", None)
    prepare_home(home)

    def start(bundle: bytes, simulation: SimulationConfig) -> tuple[Control, int]:
        control = Control(port)
        control.wait_until_up(lambda: supervisor.poll() is None)
        run = control.start_run(bundle, simulation)
        threading.Thread(target=_copy_logs, args=(control, run, log), daemon=True).start()
        return control, run

    with supervised(command, environment, log, scratch=home, locks=locks) as supervisor:
        yield start


def resources(config: Config, out: Path) -> SimulationConfig:
    """As many clients at once as there are cores, up to a cohort. They share the GPUs evenly."""
    nodes, cores = len(client_folders(out)), len(os.sched_getaffinity(0))
    workers, gpus = min(cores, cohort_size(config.federation.fraction, nodes)), 0
    if config.training.device != "cpu":
        import torch

        from fedcip_client.task import choose_device

        # Ray shows a client with a share one GPU, as number 0. For `cuda:N` it must see them all.
        if choose_device(config.training.device) == torch.device("cuda"):
            gpus = torch.cuda.device_count()
    return SimulationConfig(
        num_supernodes=nodes,
        init_args_num_cpus=workers * (cores // workers),
        client_resources_num_cpus=cores // workers,
        client_resources_num_gpus=0.99 / -(-workers // gpus) if gpus else 0,
    )


def _follow(control: Control, run: int, server: Path, done: int, rounds: int, say: Say) -> str | None:
    """Pass on each round's figures until the server says that it is done, or Flower that the run is."""
    shown, asked, size = len(read_metrics(server)), time.monotonic(), None
    with bar("Rounds", done, rounds) as progress:
        while True:
            outcome = None
            if time.monotonic() > asked + 2:
                outcome, asked = control.outcome(run), time.monotonic()
                progress.refresh()
            status, path = read_status(server), server / METRICS_FILE
            for metrics in (
                read_metrics(server)[shown:]
                if size != (size := path.exists() and path.stat().st_size)
                else ()
            ):
                with progress.external_write_mode():
                    say(metrics.describe(rounds))
                progress.update(bool(metrics.round and metrics.applied))
                shown += 1
            if outcome or (status and status.state in ("finished", "stopped")):
                return outcome
            time.sleep(0.1)


def _copy_logs(control: Control, run: int, log: BinaryIO) -> None:
    for text in control.logs(run):
        if not log.closed:
            log.write(text.encode())
            log.flush()


def _client_complaint(out: Path, since: float) -> str:
    """In a simulation the clients' logs are at hand, so the user need not look for the cause."""
    for folder in client_folders(out):
        log = folder / LOG_FILE
        if log.exists() and log.stat().st_mtime >= since:
            return f"\n{log} ends: {log.read_text().strip().splitlines()[-1]}"
    return ""
