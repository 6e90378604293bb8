"""Runs a federation on Flower's simulation engine, in processes that live as long as the call."""

import ctypes
import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from fedcip.owner.amendment import amend
from fedcip.provisioning import provisioned
from fedcip_common.config.models import Config
from fedcip_common.config.schedule import drawn_size
from fedcip_common.errors import RunStoppedError
from fedcip_common.flower.fab import write_flower_files
from fedcip_common.flower.jobs import Job, simulator
from fedcip_common.kit.handover import find_handovers
from fedcip_common.kit.kits import LOG_FILE, client_folders
from fedcip_common.kit.progress import METRICS_FILE, STATUS_FILE, read_metrics, read_status
from fedcip_common.progress_bars import bar
from fedcip_server.kit import open_server_kit
from fedcip_server.recovery import compare_with_handovers, fetch_orders

Say = Callable[[str], None]
GPU_BYTES_EACH = 8 * 10**9
"""Each process on a GPU has a context, a model and its activations of its own."""


def simulate(
    config: Config, out: Path, say: Say = print, verbose: bool = False, after: Path | None = None
) -> None:
    """Provision `out` if it is new, and run the federation in it from wherever it stands to its end.

    Settings that differ from its own are an amendment.
    """
    with simulator() as start, provisioned(config, out, after, may_differ=True):
        ctypes.CDLL(None).malloc_trim(0)  # Or glibc keeps the room of several models, which the check had.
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
        (log := out.resolve() / "flower" / "simulation.log").write_bytes(b"")
        job, devices = plan_job(config, out)
        say(f"{job.workers} members train at a time, on {devices}.")
        engine = start(job if verbose else job.model_copy(update={"log": str(log)}))
        _follow(engine, server, history.done, config.federation.rounds, say)

        status = read_status(server)
        if status is None or status.state not in ("finished", "stopped"):
            raise RuntimeError(
                f"The simulation ended early. {status.message if status else ''} Flower's output is in {log}."
            )
        if status.message:
            raise RunStoppedError(status.message + _client_complaint(out, started))
        history = kit.read_ledger(server).history
        if history.final and (number := history.round_of[history.final.number]) != config.federation.rounds:
            say(
                "The final copies are of the model of round "
                f"{number}{', the best' * (history.final.number == history.best)}."
            )


def plan_job(config: Config, out: Path) -> tuple[Job, str]:
    """As many clients at once as there are cores, up to a cohort and to what the GPUs hold. And on what."""
    nodes, cores = len(client_folders(out)), len(os.sched_getaffinity(0))
    most, gpus, devices = cores, list[str](), "the CPU"
    if config.training.device != "cpu":
        import torch

        from fedcip_client.task import choose_device

        if (device := choose_device(config.training.device)).type == "cuda":
            # A client is shown one GPU, as number 0. For `cuda:N` it must see them all.
            count = torch.cuda.device_count() if device.index is None else 0
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            gpus = [*(visible.split(",") if visible else map(str, range(count)))][:count]
            cards = [torch.cuda.get_device_properties(each) for each in range(count) or [device.index]]
            most = len(cards) * max(1, min(card.total_memory for card in cards) // GPU_BYTES_EACH)
            devices = ", ".join(card.name for card in cards)
    workers = min(config.simulation.workers or most, cores, drawn_size(config.federation.fraction, nodes))
    return Job(
        federation=str(out.resolve()),
        nodes=nodes,
        workers=workers,
        cores_each=cores // workers,
        gpus=tuple(gpus),
    ), devices


def _follow(engine: subprocess.Popen[bytes], server: Path, done: int, rounds: int, say: Say) -> None:
    """Pass on each round's figures until the server says that it is done, or the engine ends."""
    shown, size = len(read_metrics(server)), None
    with bar("Rounds", done, rounds) as progress:
        while True:
            has_ended = engine.poll() is not None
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
            if has_ended or (status and status.state in ("finished", "stopped", "failed")):
                return
            time.sleep(0.1)


def _client_complaint(out: Path, since: float) -> str:
    """In a simulation the clients' logs are at hand, so the user need not look for the cause."""
    for folder in client_folders(out):
        log = folder / LOG_FILE
        if log.exists() and log.stat().st_mtime >= since:
            return f"\n{log} ends: {log.read_text().strip().splitlines()[-1]}"
    return ""
