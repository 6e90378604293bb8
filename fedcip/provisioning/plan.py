"""Builds the first model and checks it against the settings and the data, before any key is made."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from fedcip.provisioning import validators
from fedcip.provisioning.adapters import anchors, find_adapters
from fedcip.provisioning.data_sample import sample_data
from fedcip.provisioning.layout import describe
from fedcip.provisioning.members import founder_settings
from fedcip.provisioning.succession import inherit, refuse_members_copy
from fedcip.provisioning.symmetries.derivation import derive
from fedcip_client.hooks import Hooks, extend_import_path
from fedcip_client.models import build_model
from fedcip_client.seeding import seed_torch
from fedcip_client.sensitivity import sensitivities
from fedcip_client.strength import base_samples, choose_levels
from fedcip_client.weights import fixed_of, serialise, weights_of
from fedcip_common.config.models import Config
from fedcip_common.errors import InputError
from fedcip_common.kit.terms import Adapter, Predecessor
from fedcip_common.model.layout import Layout, Weights
from fedcip_common.model.symmetry import Symmetries
from fedcip_common.randomness import source
from fedcip_common.watermark.marks import NO_MARKS, MarkPlan, plan_marks


@dataclass(frozen=True)
class Plan:
    sample_shape: tuple[int, ...]
    labels: tuple[str, ...]
    columns: tuple[str, ...]
    layout: Layout
    symmetries: Symmetries
    adapters: tuple[Adapter, ...]
    marks: MarkPlan
    levels: tuple[int, ...]
    shift: validators.Shift | None
    weights: Weights
    frozen: Weights
    """The adapters' bases and anchors."""
    fixed: bytes
    """The tensors that never travel and the samples of the carriers' bases, as a safetensors file."""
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
        ours, again = map(base_samples, (model, build_model(task.model, data.sample_shape, len(data.labels))))
        bases = {name: values for name, values in ours.items() if values.equal(again[name])}
        (inheritance.load_into if inheritance else refuse_members_copy)(model)
        batches = validators.trial_batches(model, data, hooks)
        calls, problems = validators.first_step(model, config, data, hooks)
        measured = sensitivities(model, calls)
        layout = describe(model, validators.constant_buffers(model, batches), measured)
        adapters = find_adapters(model, layout)
        if inheritance:
            inheritance.require_covered(layout)

    weights, marks, shift = weights_of(model, layout), None, None
    problems += (out_of_range := list(validators.values_out_of_range(layout, weights)))
    # Noise costs a random model nothing, and hides it from a first cohort that would use it as a base.
    costs = measured if bases or inheritance else {}
    levels = () if out_of_range else choose_levels(layout, model.state_dict(), bases, costs)
    clients, cycles = len(federation.clients), federation.schedule.final_cycle
    try:
        marks = plan_marks(layout.main_size, clients, cycles, config.watermark)
    except InputError as error:
        problems.append(str(error))
    if marks and batches and not out_of_range and ":" in task.model:  # The built-in models start untrained.
        # On simple data, random weights can do well by luck. They would not come out the same twice.
        is_pretrained = any(each.any() for each in bases.values())
        measure = partial(validators.measure_shift, model, layout, weights, batches)
        shift = measure(marks, levels if config.watermark.fingerprint else ())
        if is_pretrained and shift.is_costly and not config.watermark.needs_marks:
            marks, shift = NO_MARKS, measure(NO_MARKS, levels)
        if is_pretrained and (harm := shift.harm()):
            problems.append(harm)
    if problems or not marks:
        raise InputError(
            "The model cannot be protected as it is:" + "".join(f"\n  {each}" for each in problems)
        )

    symmetries = Symmetries(unknown=tuple(model.state_dict()))
    if calls:
        symmetries = derive(model, *calls[0].args, **calls[0].kwargs)
    fixed, frozen = fixed_of(model, layout), [*(each.base for each in adapters), *anchors(layout, adapters)]
    return Plan(
        sample_shape=data.sample_shape,
        labels=data.labels,
        columns=data.columns,
        layout=layout,
        symmetries=symmetries,
        adapters=adapters,
        marks=marks,
        levels=levels,
        shift=shift,
        weights=weights,
        frozen={name: fixed[name].float().contiguous().numpy() for name in frozen},
        fixed=serialise(fixed | bases),
        after=inheritance.predecessor if inheritance else None,
    )
