"""Keeps a hand-over current while the server runs, and fetches the orders that the owner leaves in it."""

import logging
import time
from pathlib import Path

from fedcip_common.errors import InputError
from fedcip_common.kit.handover import hand_over
from fedcip_common.kit.kits import ServerKit
from fedcip_common.kit.progress import METRICS_FILE, STATUS_FILE
from fedcip_common.ledger.file import HEAD_FILE
from fedcip_common.ledger.orders import orders_stamp
from fedcip_server.recovery import fetch_orders

RETRY_SECONDS = 10

logger = logging.getLogger(__name__)


class Mirror:
    def __init__(self, kit: ServerKit, out: Path) -> None:
        self._kit, self._out = kit, out
        self._handed: object = None
        self._fetched: object = None
        self._problem, self._not_before = "", 0.0

    def update(self) -> None:
        """A failure here must not stop the run. It is tried again after a pause."""
        if time.monotonic() < self._not_before:
            return
        try:
            if self._fetched != (stamp := orders_stamp(self._out)):
                fetch_orders(self._kit, self._out)
                self._fetched = stamp
            files = (self._kit.folder / name for name in (HEAD_FILE, METRICS_FILE, STATUS_FILE))
            if self._handed != (times := [path.stat().st_mtime_ns for path in files if path.exists()]):
                hand_over(self._kit.folder, self._out)
                self._handed, self._problem = times, ""
        except (InputError, OSError) as error:
            self._not_before = time.monotonic() + RETRY_SECONDS
            if self._problem != (problem := f"The hand-over in {self._out} is not current: {error}"):
                self._problem = problem
                logger.warning(problem)
