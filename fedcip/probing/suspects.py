"""The suspects that can be asked: a URL, a function, and an ONNX file."""

import base64
import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedcip.probing.answers import read_answer
from fedcip.probing.inputs import Batch, as_image, is_image
from fedcip.probing.surrogate import Surrogate, as_given, last_step, parts_of
from fedcip_client.data.preparing import record_of
from fedcip_common.crypto import keys
from fedcip_common.endpoint import Endpoint, Forms
from fedcip_common.errors import InputError
from fedcip_common.kit.preparation import Preparation
from fedcip_textwm.classifiers import remote
from fedcip_tracer.suspect import running
from fedcip_tracer.suspect.loading import digest_of
from fedcip_tracer.transcripts import Answer


@dataclass(frozen=True)
class Suspect:
    name: str
    identity: str | None
    """The same whenever it is the same suspect. None if that cannot be told."""
    ask: Callable[[Batch], Iterator[list[Answer]]]
    """In order, and part by part."""


def of_endpoint(endpoint: Endpoint, samples: Batch, preparation: Preparation | None) -> Suspect:
    forms = _forms(samples, preparation)
    endpoint.placeholder(forms)
    identity = keys.digest(f"{endpoint.url} {endpoint.request} {endpoint.response}".encode()).hex()
    return Suspect(
        endpoint.place,
        identity,
        lambda batch: endpoint.ask([*batch], forms, read_answer, ("labels", "scores")),
    )


def _forms(samples: Batch, preparation: Preparation | None) -> Forms:
    if samples.dtype == object:
        return remote.FORMS
    forms: dict[str, Callable[[Any], Any]] = {"input": lambda probe: as_given(probe).tolist()}
    if is_image(samples):
        return forms | {"image": _as_png}
    return forms | {"record": lambda row: record_of(row, preparation)} if preparation else forms


def _as_png(probe: Batch) -> str:
    as_image(probe).save(file := io.BytesIO(), "png")
    return base64.b64encode(file.getvalue()).decode()


def of_function(function: Callable[[Any], Any], name: str | None = None) -> Suspect:
    if isinstance(function, torch.nn.Module):
        function.eval()

    def ask(batch: Batch) -> Iterator[list[Answer]]:
        for part in parts_of(batch):
            try:
                with torch.no_grad():
                    reply = function(as_given(batch[part]))
            except Exception as error:
                raise InputError(f"The suspect failed, so there is no verdict: {error!r}.") from error
            yield _answers(reply, len(batch[part]))

    return Suspect(name or getattr(function, "__qualname__", type(function).__name__), None, ask)


@contextmanager
def of_onnx(path: Path, surrogate: Surrogate) -> Iterator[Suspect]:
    """It gets what the federation's own model gets."""

    def ask(batch: Batch) -> Iterator[list[Answer]]:
        for part in parts_of(batch):
            inputs = surrogate.inputs(as_given(batch[part]))
            named = inputs if isinstance(inputs, dict) else {"": inputs}
            outputs = run({name: each.cpu().numpy() for name, each in named.items()})
            yield _answers(last_step(outputs, named.get("attention_mask")), len(batch[part]))

    with running.started(path) as run:
        yield Suspect(path.name, digest_of([path]), ask)


def _answers(reply: Any, count: int) -> list[Answer]:
    if isinstance(reply := getattr(reply, "logits", reply), torch.Tensor):
        reply = (reply.float() if reply.is_floating_point() else reply).cpu().numpy()
    if isinstance(reply, np.ndarray):
        reply = last_step(reply)
    if isinstance(reply, str | Mapping) or not hasattr(reply, "__len__") or len(reply) != count:
        raise InputError(f"For {count} inputs, the suspect must give a list or an array of {count} answers.")
    try:
        return list(map(read_answer, reply))
    except ValueError as error:
        raise InputError(f"There is no verdict: {error}.") from None
