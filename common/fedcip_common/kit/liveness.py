"""A file that is touched while a kit's server or node is at work. Health checks read its age."""

import contextlib
from pathlib import Path

PULSE_FILE = "pulse"


def beat(kit: Path) -> None:
    with contextlib.suppress(OSError):  # A full disk must not end what the pulse reports on.
        (kit / PULSE_FILE).touch(0o600)


def stop(kit: Path) -> None:
    (kit / PULSE_FILE).unlink(missing_ok=True)
