"""Encrypted federated learning that can trace a leaked model to its source.

run = fedcip.simulate("runs/first", model=build, loaders=loaders, clients=10, rounds=5)
report = fedcip.trace("leaked.safetensors", federation=run)
"""

from importlib import import_module
from typing import TYPE_CHECKING

from fedcip_common.errors import InputError, RunStoppedError

if TYPE_CHECKING:
    from fedcip.api import (
        Report,
        Run,
        amend,
        check,
        compare,
        finish,
        init,
        load_model,
        predict,
        probe,
        proceed,
        reissue,
        simulate,
        trace,
        write_probes,
    )
    from fedcip_client.hooks import Client, Context
    from fedcip_common.endpoint import Endpoint
    from fedcip_server.strategy import EncryptedFedAvg

__all__ = [
    "Client",
    "Context",
    "EncryptedFedAvg",
    "Endpoint",
    "InputError",
    "Report",
    "Run",
    "RunStoppedError",
    "amend",
    "check",
    "compare",
    "finish",
    "init",
    "load_model",
    "predict",
    "probe",
    "proceed",
    "reissue",
    "simulate",
    "trace",
    "write_probes",
]


def __getattr__(name: str) -> object:
    """The API loads on first use, so that the command line starts quickly."""
    if name in ("testing", "text"):
        return import_module(f"fedcip.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'fedcip' has no attribute {name!r}")
    homes = {
        "Client": "fedcip_client.hooks",
        "Context": "fedcip_client.hooks",
        "EncryptedFedAvg": "fedcip_server.strategy",
        "Endpoint": "fedcip_common.endpoint",
    }
    return getattr(import_module(homes.get(name, "fedcip.api")), name)
