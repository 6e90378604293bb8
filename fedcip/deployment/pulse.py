"""A file that is touched while a kit's server or node is at work, for the status and for health checks."""

import contextlib
import time
from pathlib import Path

PULSE_FILE = "pulse"
FRESH_SECONDS = 60


def beat(kit: Path) -> None:
    with contextlib.suppress(OSError):  # A full disk must not end what the pulse reports on.
        (kit / PULSE_FILE).touch(0o600)


def stop(kit: Path) -> None:
    (kit / PULSE_FILE).unlink(missing_ok=True)


def is_beating(kit: Path) -> bool:
    try:
        return time.time() - (kit / PULSE_FILE).stat().st_mtime < FRESH_SECONDS
    except FileNotFoundError:
        return False
