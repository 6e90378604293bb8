"""A user's own code, named as `package.module:function` in a kit."""

import pkgutil
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedcip_common.errors import InputError


def resolve(setting: str, reference: str) -> Callable[..., Any]:
    try:
        function: Callable[..., Any] = pkgutil.resolve_name(reference)
    except InputError:
        raise
    except Exception as error:  # The module is the user's, and may raise anything.
        raise InputError(f"{setting}: cannot import {reference!r}: {error}.") from error
    if not callable(function):
        raise InputError(f"{setting}: {reference} is no function.")
    return function


def extend_import_path(folders: Iterable[str]) -> None:
    sys.path.extend(folder for folder in folders if folder not in sys.path)


@contextmanager
def users_code(failing: str) -> Iterator[None]:
    """It may raise anything. That becomes an InputError, with the last line of the user's that ran."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [
            each
            for each in frames
            if not re.search(r"/(site-packages|lib/python[\d.]+|fedcip(_\w+)?)/", each.filename)
        ]
        place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
        raise InputError(f"{failing}: {type(error).__name__}: {error}{place}") from error
