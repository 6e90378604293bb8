"""Reads a pickle as data. Whatever it names is never imported, and whatever it calls is only noted."""

import pickle
from collections.abc import Callable
from functools import cache
from typing import IO, Any, ClassVar, Self


class Call:
    """Stands in for the result of calling what a pickle names, and keeps all that the pickle gives it."""

    name: ClassVar[str] = ""
    arguments: tuple[Any, ...]
    state: Any
    items: list[tuple[Any, Any]]

    def __new__(cls, /, *arguments: Any, **named: Any) -> Self:
        self = super().__new__(cls)
        self.arguments, self.state, self.items = arguments, None, list(named.items())
        return self

    def __call__(self, *arguments: Any) -> Call:
        return Call(self, *arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items.append((key, value))

    def append(self, value: Any) -> None:
        self[len(self.items)] = value

    add = append


@cache
def _stand_in(name: str) -> type[Call]:
    return type("Call", (Call,), {"name": name})


def load(file: IO[bytes], resolve: Callable[[Any], object]) -> Any:
    """The next pickle in the file. `resolve` gives what stands for a persistent id."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> type[Call]:
            return _stand_in(f"{module}.{name}")

        def persistent_load(self, saved: Any) -> object:
            return resolve(saved)

    return Unpickler(file, encoding="latin1").load()


def as_bytes(value: Any) -> bytes:
    """Old protocols write bytes as text."""
    if isinstance(value, Call):
        value = value.arguments[0] if value.arguments else b""
        return as_bytes(value)
    return value.encode("latin1") if isinstance(value, str) else bytes(memoryview(value))
