"""The process in which a node's ClientApp runs. It stays from round to round, with torch and the data loaded.

It is apart from the node so that training that nobody waits for can be ended, and so that a crash costs one
round. It runs the installed ClientApp on the kit, and is given nothing of the server's but the message.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from flwr.app import Message

from fedcip_common.config.models import LocalSettings
from fedcip_common.errors import InputError
from fedcip_common.kit.kits import KNOWN_ANSWER_FILE, ClientSecrets, open_kit
from fedcip_common.logs import show_logs
from fedcip_common.protocol.parcels import Parcels


class WorkerEndedError(Exception):
    """It crashed, or was ended."""


class Worker:
    def __init__(self, kit: Path, blank: Path) -> None:
        """`blank` is an empty folder to work in, so that no stray module or file is picked up."""
        self._kit, self._blank = kit, blank
        self._start()

    def check_device(self, settings: LocalSettings) -> str:
        """Like the next two, it says what it has found, or raises InputError."""
        return self._check(_check_device, settings)

    def check_model(self, settings: LocalSettings) -> str:
        return self._check(_check_model, settings)

    def check_data(self, settings: LocalSettings) -> str:
        return self._check(_check_data, settings)

    def _check(self, job: Callable[[Path, LocalSettings], str], settings: LocalSettings) -> str:
        try:
            return self._call(job, settings, lambda: True)
        except WorkerEndedError as error:  # It may be the user's code.
            raise InputError(f"Cannot load the model and the data. {error}") from None

    def respond(self, message: Message, is_wanted: Callable[[], bool]) -> Message:
        return self._call(_respond, message, is_wanted)

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_work, args=(theirs, self._kit, self._blank))
        self._process.start()
        theirs.close()

    def _call[T](self, job: Callable[[Path, Any], T], argument: object, is_wanted: Callable[[], bool]) -> T:
        done, unwanted = threading.Event(), threading.Event()

        def end_when_unwanted(process: BaseProcess) -> None:
            while not done.wait(0.5):
                if not is_wanted():
                    unwanted.set()
                    process.kill()

        threading.Thread(target=end_when_unwanted, args=(self._process,), daemon=True).start()
        try:
            self._pipe.send((job, argument))
            result: T | InputError = self._pipe.recv()
        except EOFError, OSError:
            self.close()
            cause = f"The training process died with status {self._process.exitcode}."
            self._start()
            raise WorkerEndedError("The server ended the session." if unwanted.is_set() else cause) from None
        finally:
            done.set()
        if isinstance(result, InputError):
            raise result
        return result


@contextmanager
def working(kit: Path) -> Iterator[Worker]:
    with TemporaryDirectory(prefix="fedcip-") as blank, closing(Worker(kit, Path(blank))) as worker:
        yield worker


def _work(pipe: Connection, kit: Path, blank: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.chdir(blank)
    show_logs()
    multiprocessing.set_start_method(None, force=True)  # A user's DataLoader expects the platform's own.
    while True:
        job, argument = pipe.recv()
        try:
            pipe.send(job(kit, argument))
        except InputError as error:
            pipe.send(error)
        del argument


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _check_device(_: Path, settings: LocalSettings) -> str:
    from fedcip_client.task import describe_device

    return describe_device(settings.device)


def _check_model(folder: Path, settings: LocalSettings) -> str:
    from fedcip_client.task import load_model

    load_model(kit := open_kit(ClientSecrets, folder), settings)
    is_compared = (folder / KNOWN_ANSWER_FILE).exists()
    return kit.terms.model + ", which computes what the owner's does" * is_compared


def _check_data(folder: Path, settings: LocalSettings) -> str:
    from fedcip_client.task import load_task

    task = load_task(
        open_kit(ClientSecrets, folder), settings.model_copy(update={"device": "cpu"}), joining=True
    )
    part = f"share {share.index + 1} of {share.of} of " if (share := settings.share) else ""
    return f"{len(task.train):,} samples: {part}{settings.loaders or settings.dataset}"


def _respond(kit: Path, message: Message) -> Message:
    from fedcip_client.app import app, node_context

    return app(message, node_context(kit, Parcels.of(kit)))
