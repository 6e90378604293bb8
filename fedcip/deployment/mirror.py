"""Keeps a hand-over current while the server runs, and fetches the orders that the owner leaves in it."""

import time
from collections.abc import Callable
from pathlib import Path

from fedcip_common.errors import InputError
from fedcip_common.handover import hand_over
from fedcip_common.kits import ServerKit
from fedcip_common.ledger import HEAD_FILE
from fedcip_common.orders import orders_stamp
from fedcip_common.progress import METRICS_FILE, STATUS_FILE
from fedcip_server.recovery import fetch_orders

RETRY_SECONDS = 10


class Mirror:
    def __init__(self, kit: ServerKit, out: Path, say: Callable[[str], None]) -> None:
        self._kit, self._out, self._say = kit, out, say
        self._handed: object = None
        self._fetched: object = None
        self._problem, self._not_before = "", 0.0

    def update(self) -> None:
        """A failure here must not stop the run. It is tried again after a pause."""
        if time.monotonic() < self._not_before:
            return
        try:
            if self._fetched != (stamp := orders_stamp(self._out)):
                fetch_orders(self._kit, self._out, self._say)
                self._fetched = stamp
            files = (self._kit.folder / name for name in (HEAD_FILE, METRICS_FILE, STATUS_FILE))
            if self._handed != (times := [path.stat().st_mtime_ns for path in files if path.exists()]):
                hand_over(self._kit.folder, self._out)
                self._handed, self._problem = times, ""
        except (InputError, OSError) as error:
            self._not_before = time.monotonic() + RETRY_SECONDS
            if self._problem != (problem := f"The hand-over in {self._out} is not current: {error}"):
                self._problem = problem
                self._say(problem)
