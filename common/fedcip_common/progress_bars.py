"""Bars for long work. They show only on a terminal, after a second, and leave nothing behind."""

from collections.abc import Iterable
from threading import RLock
from typing import Any

from tqdm import tqdm

_STYLE: dict[str, Any] = {"disable": None, "delay": 1, "leave": False, "dynamic_ncols": True}


class _Bar(tqdm):  # type: ignore[type-arg]
    """Tqdm's own lock is a semaphore, which a trainer that is killed would leave behind."""

    _lock = RLock()


def tracked[T](items: Iterable[T], doing: str, total: int | None = None) -> Iterable[T]:
    return _Bar(items, doing, total, **_STYLE)


def bar(doing: str, done: int, total: int) -> tqdm[Any]:
    return _Bar(desc=doing, initial=done, total=total, **_STYLE)
