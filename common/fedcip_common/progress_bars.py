"""Bars for long work. They show only on a terminal, after a second, and leave nothing behind."""

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

_STYLE: dict[str, Any] = {"disable": None, "delay": 1, "leave": False, "dynamic_ncols": True}


def tracked[T](items: Iterable[T], doing: str, total: int | None = None) -> Iterable[T]:
    return tqdm(items, doing, total, **_STYLE)


def bar(doing: str, done: int, total: int) -> tqdm[Any]:
    return tqdm(desc=doing, initial=done, total=total, **_STYLE)
