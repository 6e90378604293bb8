"""Builds the first model and checks it against the settings and the data, before any key is made."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from fedcip.provisioning import validators
from fedcip.provisioning.data_sample import DataSample, sample_data
from fedcip.provisioning.layout import describe, find_adapters
from fedcip.provisioning.members import founder_settings
from fedcip.provisioning.succession import inherit, refuse_members_copy
from fedcip.provisioning.symmetries.derivation import derive
from fedcip_client.hooks import Hooks, extend_import_path
from fedcip_client.models import build_model
from fedcip_client.seeding import seed_torch
from fedcip_client.weights import fixed_of, serialise, weights_of
from fedcip_common.config.models import Config
from fedcip_common.errors import InputError
from fedcip_common.kit.terms import Adapter, Predecessor
from fedcip_common.model.layout import Layout, Weights
from fedcip_common.model.symmetry import Symmetries
from fedcip_common.randomness import source
from fedcip_common.watermark.marks import MarkPlan, plan_marks


@dataclass(frozen=True)
class Plan:
    sample_shape: tuple[int, ...]
    labels: tuple[str, ...]
    columns: tuple[str, ...]
    layout: Layout
    symmetries: Symmetries
    adapters: tuple[Adapter, ...]
    marks: MarkPlan
    shift: validators.Shift | None
    weights: Weights
    bases: Weights
    fixed: bytes
    """The tensors that never travel, as a safetensors file."""
    after: Predecessor | None


def make_plan(config: Config, after: Path | None = None) -> Plan:
    """Raises one InputError that lists every problem with the model."""
    task, federation = config.task, config.federation
    extend_import_path(task.import_path)
    hooks = Hooks.of(founder_settings(config, 0))
    inheritance = inherit(after) if after else None
    with torch.random.fork_rng(devices=[]):
        data = sample_data(config, inheritance.terms if inheritance else None)
        seed_torch(source("first model"))
        model = build_model(task.model, data.sample_shape, len(data.labels)).cpu()
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise InputError(f"task.model: {task.model} has no parameters to train.")
        (inheritance.load_into if inheritance else refuse_members_copy)(model)
        batches = validators.trial_batches(model, data, hooks)
        layout = describe(model, validators.constant_buffers(model, batches))
        if inheritance:
            inheritance.require_covered(layout)
        problems = list(validators.own_functions(model, config, data, hooks))

    weights, marks, shift = weights_of(model, layout), None, None
    problems += (out_of_range := list(validators.values_out_of_range(layout, weights)))
    clients, cycles = len(federation.clients), federation.schedule.final_cycle
    try:
        marks = plan_marks(layout.carrier_size, clients, cycles, config.watermark.bits)
    except InputError as error:
        problems.append(str(error))
    if marks and batches and not out_of_range and ":" in task.model:  # The built-in models start untrained.
        shift = validators.measure_shift(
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
    return Plan(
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
        after=inheritance.predecessor if inheritance else None,
    )


def _is_pretrained(name: str, data: DataSample, layout: Layout, weights: Weights) -> bool:
    """On simple data, random weights can do well by luck. They would not come out the same twice."""
    again = weights_of(build_model(name, data.sample_shape, len(data.labels)), layout)
    return any(np.array_equal(weights[each.name], again[each.name]) for each in layout.carriers)
