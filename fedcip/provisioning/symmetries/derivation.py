"""Derives a model's channel symmetries from the graph of one forward pass."""

import copy
import logging
from typing import Any

import numpy as np
import torch
from torch import nn

from fedcip.attacks.disguise import disguise
from fedcip.provisioning.symmetries.recorder import Recorder
from fedcip_client.data.batches import tensors_in
from fedcip_client.sensitivity import Call
from fedcip_common.model.symmetry import Symmetries

__all__ = ["derive"]

TOLERANCE = 1e-3
"""How far rounding may move an output of the disguised model, as a share of the largest."""


def derive(model: nn.Module, /, *args: Any, **kwargs: Any) -> Symmetries:
    """The symmetries that `model` shows on these arguments. Whatever cannot be followed is unknown."""
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            return _derive(copy.deepcopy(model).cpu().eval(), Call(args, kwargs))
    except Exception as error:  # The model is the user's code, and may raise anything.
        logging.getLogger(__name__).info("The model's symmetries are unknown: %s", error)
        return Symmetries(unknown=tuple(model.state_dict()))


def _derive(model: nn.Module, call: Call) -> Symmetries:
    state = model.state_dict(keep_vars=True)
    recorder = Recorder(state)
    with recorder:
        output = copy.deepcopy(call).on(model)
    symmetries = recorder.trace.finish(output)

    # TorchScript and compiled extensions work out of the recorder's sight, so the result is put to the test.
    expected = [tensor.clone() for tensor in tensors_in(output)]
    weights = {
        name: value.detach().float().numpy() for name, value in state.items() if value.is_floating_point()
    }
    for name, values in disguise(weights, symmetries, np.random.default_rng(0)).items():
        state[name].copy_(torch.as_tensor(values))
    for before, after in zip(expected, tensors_in(copy.deepcopy(call).on(model)), strict=True):
        if not (after - before).abs().max() <= TOLERANCE * before.abs().max():
            raise ValueError("its output changed under the symmetries that its graph suggests")
    return symmetries
