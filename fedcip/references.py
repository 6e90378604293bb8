"""Clients run in processes of their own, so a user's functions reach them by name."""

import inspect
import sys
from collections.abc import Callable
from pathlib import Path

from fedcip_common.errors import InputError
from fedcip_common.references import resolve


def reference(setting: str, function: Callable[..., object]) -> tuple[str, Path]:
    """`package.module:function`, and the folder from which that can be imported."""
    module, name = sys.modules.get(getattr(function, "__module__", "")), getattr(function, "__qualname__", "")
    source = getattr(module, "__file__", None)
    if not (module and source and Path(source).is_file() and getattr(module, name, None) is function):
        raise InputError(
            f"{setting}: each client imports this function by its name, so define it at the top level of a "
            ".py file. A lambda, a nested function, an instance or a notebook's cell will not do."
        )
    path = Path(source).resolve()
    dotted = module.__spec__.name if module.__spec__ else path.stem
    if not all(part.isidentifier() for part in dotted.split(".")):
        raise InputError(
            f"{setting}: {path.name} cannot be imported. Name it with letters, digits and underscores."
        )
    if module.__name__ == "__main__" and sys.modules.setdefault(dotted, module) is not module:
        raise InputError(f"{setting}: another module is called {dotted}. Rename {path.name}.")
    return f"{dotted}:{name}", path.parents[dotted.count(".") + (path.stem == "__init__")]


def refuse_while_imported() -> None:
    """A script with no guard would start a federation in each client that imports it."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_code is resolve.__code__:
            raise InputError(
                'Clients import your script, so start FedCIP under `if __name__ == "__main__":`.'
            )
        frame = frame.f_back
