"""Builds the first model and checks it against the settings and the data, before any key is made."""

import secrets
from dataclasses import dataclass

import numpy as np
import torch

from fedcip.describe import describe, find_adapters
from fedcip.provisioning import checks
from fedcip.provisioning.members import founder_settings
from fedcip.provisioning.survey import Survey, survey
from fedcip.symmetries import derive
from fedcip_client.code import Hooks, extend_import_path
from fedcip_client.models import build_model
from fedcip_client.state import fixed_of, serialise, weights_of
from fedcip_common.config import Config
from fedcip_common.errors import InputError
from fedcip_common.layout import Layout, Weights
from fedcip_common.marks import MarkPlan, plan_marks
from fedcip_common.symmetry import Symmetries
from fedcip_common.terms import Adapter


@dataclass(frozen=True)
class Blueprint:
    sample_shape: tuple[int, ...]
    labels: tuple[str, ...]
    columns: tuple[str, ...]
    layout: Layout
    symmetries: Symmetries
    adapters: tuple[Adapter, ...]
    marks: MarkPlan
    shift: checks.Shift | None
    weights: Weights
    bases: Weights
    fixed: bytes
    """The tensors that never travel, as a safetensors file."""


def draw_up(config: Config) -> Blueprint:
    """Raises one InputError that lists every problem with the model."""
    task, federation = config.task, config.federation
    extend_import_path(task.import_path)
    hooks = Hooks.of(founder_settings(config, 0))
    with torch.random.fork_rng(devices=[]):
        data = survey(config)
        _seed_secretly()
        model = build_model(task.model, data.sample_shape, len(data.labels)).cpu()
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise InputError(f"task.model: {task.model} has no parameters to train.")
        batches = checks.trial_batches(model, data, hooks)
        layout = describe(model, checks.constant_buffers(model, batches))
        problems = list(checks.own_functions(model, config, data, hooks))

    weights, marks, shift = weights_of(model, layout), None, None
    problems += checks.values_out_of_range(layout, weights)
    clients, cycles = len(federation.clients), federation.schedule.final_cycle
    try:
        marks = plan_marks(layout.carrier_size, clients, cycles, config.watermark.bits)
    except InputError as error:
        problems.append(str(error))
    if marks and batches and ":" in task.model:  # The built-in models start untrained.
        shift = checks.measure_shift(
            model, layout, weights, batches, marks.marked, config.watermark.fingerprint
        )
        if (harm := shift.harm()) and _is_pretrained(task.model, data, layout, weights):
            problems.append(harm)
    if problems or not marks:
        raise InputError(
            "The model cannot be protected as it is:" + "".join(f"\n  {each}" for each in problems)
        )

    example = batches[0][0] if batches else None
    if isinstance(example, torch.Tensor):
        symmetries = derive(model, example[:2])
    else:
        symmetries = Symmetries(unknown=tuple(tensor.name for tensor in layout.packed))
    fixed, adapters = fixed_of(model, layout), find_adapters(layout)
    return Blueprint(
        sample_shape=data.sample_shape,
        labels=data.labels,
        columns=data.columns,
        layout=layout,
        symmetries=symmetries,
        adapters=adapters,
        marks=marks,
        shift=shift,
        weights=weights,
        bases={each.base: fixed[each.base].float().contiguous().numpy() for each in adapters},
        fixed=serialise(fixed),
    )


def _is_pretrained(name: str, data: Survey, layout: Layout, weights: Weights) -> bool:
    """On simple data, random weights can do well by luck. They would not come out the same twice."""
    again = weights_of(build_model(name, data.sample_shape, len(data.labels)), layout)
    return any(np.array_equal(weights[each.name], again[each.name]) for each in layout.carriers)


def _seed_secretly() -> None:
    """Fill the whole state of torch's Mersenne Twister. A seed has 32 bits, and a server could try all."""
    torch.manual_seed(secrets.randbits(63))
    state, words = torch.get_rng_state(), 624
    header = 24  # The seed, two flags and an index come before the words, which are 64 bits wide.
    state[header : header + 8 * words].view(torch.int64).copy_(
        torch.tensor([secrets.randbits(32) for _ in range(words)])
    )
    torch.set_rng_state(state)
