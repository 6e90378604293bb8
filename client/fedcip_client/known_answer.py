"""A known-answer test of a user's model: whether a member's code computes what the owner's does.

The same names and shapes do not show that. So the owner runs its model on made-up weights and made-up inputs,
which tell nothing of the real ones, and puts the outputs in the kits.
"""

import json
import zlib
from collections.abc import Mapping
from math import prod, sqrt
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import nn
from torch.utils import _pytree as pytree

from fedcip_client.data.batches import tensors_in
from fedcip_client.sensitivity import Call
from fedcip_client.weights import load_into, serialise
from fedcip_common.crypto import keys
from fedcip_common.errors import InputError
from fedcip_common.model.layout import Layout
from fedcip_common.references import users_code

FORMAT = "fedcip-known-answer/1"
MOST_ROWS, MOST_OUTPUTS = 4, 2**14
PERIOD = 65_521
LEAST_TOLERANCE, MOST_TOLERANCE = 1e-3, 0.2
MARGIN = 30
"""Over what rounding does to the outputs on the owner's host."""


def make_known_answer(
    model: nn.Module, twin: nn.Module, layout: Layout, fixed: Mapping[str, torch.Tensor], call: Call
) -> bytes | None:
    """None if the model takes more than tensors and switches, or gives no steady outputs on such inputs.

    `twin` is built anew, as a member's will be.
    """
    leaves, structure = pytree.tree_flatten((call.args, call.kwargs))
    if not all(isinstance(each, torch.Tensor | bool | None) for each in leaves):
        return None
    switches = {number: each for number, each in enumerate(leaves) if not isinstance(each, torch.Tensor)}
    rounding = max(torch.finfo(each.dtype).eps for each in model.parameters() if each.is_floating_point())
    for rows in (MOST_ROWS, None):  # A first axis need not be the samples'.
        inputs = {str(at): _like(each, rows, str(at)) for at, each in enumerate(leaves) if at not in switches}
        made_up = Call(
            *pytree.tree_unflatten([inputs.get(str(at), each) for at, each in enumerate(leaves)], structure)
        )
        try:
            outputs, nudged = (
                _outputs(each, layout, fixed, made_up, nudge)
                for each, nudge in ((model, 0), (twin, 2 * rounding))
            )
            form = {"structure": pytree.treespec_dumps(structure), "switches": json.dumps(switches)}
        except Exception:  # The model is the user's, and may refuse such inputs in any way.
            continue
        if (tolerance := MARGIN * _distance(nudged, outputs) + LEAST_TOLERANCE) < MOST_TOLERANCE:
            return serialise(
                inputs | {"outputs": outputs}, form | {"format": FORMAT, "tolerance": str(tolerance)}
            )
    return None


def check_known_answer(
    path: Path, model: nn.Module, layout: Layout, fixed: Mapping[str, torch.Tensor]
) -> None:
    """It leaves made-up weights in the model."""
    with users_code(f"{path} is damaged"), safetensors.safe_open(path, "pt") as file:
        form, tensors = file.metadata(), {name: file.get_tensor(name) for name in file.offset_keys()}
        structure, leaves = pytree.treespec_loads(form["structure"]), json.loads(form["switches"]) | tensors
        call = Call(
            *pytree.tree_unflatten([leaves[str(at)] for at in range(structure.num_leaves)], structure)
        )
    with users_code("The model built here fails on inputs that the owner's takes"):
        distance = _distance(_outputs(model, layout, fixed, call), tensors["outputs"])
    if not distance <= float(form["tolerance"]):
        raise InputError(
            "The model built here has the federation's tensors, and computes something else: with the same "
            f"weights and inputs, its outputs differ from the owner's by {distance:.1%}. Use the owner's "
            "code, "
            "and the same releases of its libraries."
        )


def _outputs(
    model: nn.Module, layout: Layout, fixed: Mapping[str, torch.Tensor], call: Call, nudge: float = 0
) -> torch.Tensor:
    weights = {}
    for tensor in layout.packed:
        values = _noise(tensor.name, tensor.shape)
        if len(tensor.shape) > 1:
            values *= sqrt(3 * tensor.shape[0] / tensor.size)
        else:  # A scale or a variance lies near 1.
            values = values / 10 + (not tensor.name.endswith(("bias", "mean")))
        weights[tensor.name] = (values + nudge * values * values.flip(-1).sign() if nudge else values).numpy()
    load_into(model.cpu(), layout, weights, fixed)
    inputs: Any = pytree.tree_map_only(torch.Tensor, torch.clone, (call.args, call.kwargs))
    with torch.no_grad():
        found = [each for each in tensors_in(Call(*inputs).on(model.eval())) if each.is_floating_point()]
    outputs = next((each for each in found if each.ndim), found[0]).reshape(-1).float()
    return outputs[:: -(-len(outputs) // MOST_OUTPUTS)]


def _like(real: torch.Tensor, rows: int | None, name: str) -> torch.Tensor:
    """Of a real input, only the shape and the type. Zeros and ones pass as tokens and masks alike."""
    values = _noise(name, tuple((real[:rows] if real.ndim else real).shape))
    return (values if real.is_floating_point() else values > -0.5).to(real.dtype)


def _noise(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    """From -1 to 1, and the same with every release of torch."""
    stream = keys.stream(bytes(keys.KEY_BYTES), min(size := prod(shape), PERIOD), zlib.crc32(name.encode()))
    return (torch.tensor(stream) / 127.5 - 1).repeat(size // PERIOD + 1)[:size].reshape(shape)


def _distance(found: torch.Tensor, known: torch.Tensor) -> float:
    return float((found - known).norm() / known.norm()) if found.shape == known.shape else torch.inf
