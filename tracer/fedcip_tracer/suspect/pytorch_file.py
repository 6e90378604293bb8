"""Reads what `torch.save` wrote, with torch's restricted loader."""

import pickle
import re
from collections.abc import Iterator
from pathlib import Path

import torch

from fedcip_common.errors import InputError
from fedcip_tracer.suspect import limits, pytorch_stream
from fedcip_tracer.suspect.files import sniff
from fedcip_tracer.suspect.stored import Array


class _Ignored:
    """Stands in for the settings and metrics in a training checkpoint, so that none of their code runs."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


_IGNORED = (
    "argparse.Namespace",
    "types.SimpleNamespace",
    "datetime.datetime",
    "pathlib.PosixPath",
    "pathlib.WindowsPath",
    "pathlib._local.PosixPath",
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
)
_ADVICE = "Load it in a sandbox and save its state dict alone"


def read(path: Path) -> Iterator[tuple[str, Array]]:
    # Torch keeps one name for each class that it allows.
    stand_ins = [(type("Ignored", (_Ignored,), {}), name) for name in _IGNORED]
    try:
        # Given a path, torch would choose a loader by the file's name.
        with torch.serialization.safe_globals(list(stand_ins)), path.open("rb") as file:
            if sniff(path) == "zip":
                content = torch.load(file, map_location="cpu", weights_only=True)
            else:
                content = pytorch_stream.load(file, dict.fromkeys(_IGNORED, _Ignored))
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S{1,100})", str(error))
        raise InputError(
            f"its pickle holds more than weights{f' ({found[1]})' if found else ''}, and loading that "
            f"could run code. {_ADVICE}"
        ) from error
    except RuntimeError as error:
        if "TorchScript" in str(error):
            raise InputError(f"it is a TorchScript archive, which holds code. {_ADVICE}") from error
        raise
    allowed = limits.unpacked_bytes(path.stat().st_size)
    for name, tensor in _walk(content, (), set()):
        # With a stride of zero, a few bytes can pose as a tensor of any size.
        limits.require("the size of a tensor in bytes", 4 * tensor.numel(), allowed)
        if not (tensor.is_complex() or tensor.is_meta or tensor.is_nested):
            yield name, _values(tensor.detach())


def _walk(value: object, keys: tuple[str, ...], seen: set[int]) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        # A quantised Linear keeps its weight and bias as a pair.
        name = ".".join(keys).replace("_packed_params._packed_params.0", "weight")
        yield name.replace("_packed_params._packed_params.1", "bias"), value
    elif isinstance(value, dict | list | tuple) and id(value) not in seen and len(keys) < limits.MAX_NESTING:
        seen.add(id(value))
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _walk(item, (*keys, str(key)), seen)


def _values(tensor: torch.Tensor) -> Array:
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    if tensor.is_floating_point() and tensor.dtype != torch.float16:
        tensor = tensor.float()
    return tensor.numpy(force=True)
