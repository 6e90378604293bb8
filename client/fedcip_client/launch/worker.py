"""The process in which a node's ClientApp runs. It stays from round to round, with torch and the data loaded.

It is apart from the node so that training that nobody waits for can be ended, and so that a crash costs one
round. It runs the installed ClientApp on the kit, and is given nothing of the server's but the message.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from flwr.app import Context, Message, RecordDict

from fedcip_common.config.models import LocalSettings
from fedcip_common.errors import InputError
from fedcip_common.kit.kits import ClientSecrets, open_kit
from fedcip_common.logs import show_logs


class WorkerEndedError(Exception):
    """It crashed, or was ended."""


class Worker:
    def __init__(self, kit: Path, blank: Path) -> None:
        """`blank` is an empty folder to work in, so that no stray module or file is picked up."""
        self._kit, self._blank = kit, blank
        self._start()

    def prepare(self, settings: LocalSettings) -> tuple[int, str]:
        """Loads the model and the data. Returns the samples and the device, or raises InputError."""
        try:
            return self._call(_prepare, settings, lambda: True)
        except WorkerEndedError as error:  # Both may be the user's code.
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


def _prepare(kit: Path, settings: LocalSettings) -> tuple[int, str]:
    from fedcip_client.task import choose_device, load_task

    task = load_task(open_kit(ClientSecrets, kit), settings, joining=True)
    return len(task.train), str(choose_device(settings.device))


def _respond(kit: Path, message: Message) -> Message:
    from fedcip_client.app import app

    metadata = message.metadata
    return app(message, Context(metadata.run_id, metadata.dst_node_id, {"kit": str(kit)}, RecordDict(), {}))
