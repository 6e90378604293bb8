"""Builds the first model and checks it against the settings and the data, before any key is made."""

import copy
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import torch

from fedcip.provisioning import validators
from fedcip.provisioning.adapters import anchors, find_adapters
from fedcip.provisioning.code import gather_code
from fedcip.provisioning.data_sample import DataSample, sample_data
from fedcip.provisioning.layout import describe, narrowed
from fedcip.provisioning.members import founder_settings
from fedcip.provisioning.succession import inherit, refuse_members_copy
from fedcip.provisioning.symmetries.derivation import derive
from fedcip.provisioning.trial import Trial
from fedcip_client.hooks import Hooks
from fedcip_client.known_answer import make_known_answer
from fedcip_client.models import build_model
from fedcip_client.seeding import seed_torch
from fedcip_client.sensitivity import sensitivities
from fedcip_client.strength import BASE, base_samples, choose_levels
from fedcip_client.weights import fixed_of, serialise, unfrozen, weights_of
from fedcip_common.config.models import Config
from fedcip_common.config.steering import Objective
from fedcip_common.errors import InputError
from fedcip_common.kit.terms import Adapter, Predecessor
from fedcip_common.model.layout import Layout, Weights
from fedcip_common.model.symmetry import Symmetries
from fedcip_common.randomness import source
from fedcip_common.references import extend_import_path, users_code
from fedcip_common.watermark.fingerprints import rms
from fedcip_common.watermark.marks import NO_MARKS, MarkPlan, plan_marks

MOST_PROBLEMS = 12


@dataclass(frozen=True)
class Plan:
    data: DataSample
    objective: Objective
    metrics: tuple[str, ...]
    notes: tuple[str, ...]
    averaged: tuple[str, ...]
    """What training changes without a gradient."""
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
    known_answer: bytes | None
    code: dict[str, bytes]
    after: Predecessor | None


def make_plan(config: Config, after: Path | None = None) -> Plan:
    """Raises one InputError that lists every problem with the model."""
    task, federation = config.task, config.federation
    extend_import_path(task.import_path)
    hooks = Hooks.of(founder_settings(config, 0))
    inheritance = inherit(after) if after else None
    with torch.random.fork_rng(devices=[]):
        data = sample_data(config, inheritance.kit if inheritance else None)
        seed_torch(source("first model"))
        model = build_model(task.model, data.sample_shape, len(data.labels)).cpu()
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise InputError(f"task.model: {task.model} has no parameters to train.")
        _refuse(list(validators.unsupported_state(model)))
        ours, again = map(base_samples, (model, build_model(task.model, data.sample_shape, len(data.labels))))
        (inheritance.load_into if inheritance else refuse_members_copy)(model)

        with users_code("task.model cannot be copied"):
            trial, spare = Trial(config, data, hooks, copy.deepcopy(model)), copy.deepcopy(model)
        batches = validators.trial_batches(spare, data)
        _refuse([] if task.train else list(validators.too_few_outputs(spare, batches, len(data.labels))))
        trial.train(model)
        _refuse(list(validators.unaveraged(model, trial.model, trial.moved)))
        calls, moving = trial.calls, _moving(trial, task.averaged)
        with unfrozen(spare, moving):
            measured = sensitivities(spare, calls)
        with unfrozen(model, moving):
            layout = describe(model, moving, measured)
        trained = {BASE + tensor.name for tensor in layout.packed}
        bases = {
            name: values for name, values in ours.items() if name in trained and values.equal(again[name])
        }
        layout = narrowed(layout, model.state_dict(), lambda name: BASE + name in bases)
        adapters = find_adapters(model, layout)
        if inheritance:
            inheritance.require_covered(layout)

    weights, marks, shift = weights_of(model, layout), None, None
    if not (out_of_range := list(validators.values_out_of_range(layout, weights))) and not trial.problems:
        trial.send(model, layout)
    problems = [*trial.problems, *out_of_range, *validators.coarse_statistics(layout, trial.model)]
    # Noise costs a random model nothing, and hides it from a first cohort that would use it as a base.
    costs = measured if bases or inheritance else {}
    levels = () if out_of_range else choose_levels(layout, model.state_dict(), bases, costs)
    clients, cycles = len(federation.clients), federation.schedule.final_cycle
    # On simple data, random weights can do well by luck. They would not come out the same twice.
    pretrained = {name.removeprefix(BASE) for name, values in bases.items() if values.any()}
    sensitivity = sum(
        (measured or {}).get(tensor.name, 0) * rms(weights[tensor.name]) ** 2
        for tensor in layout.main_carriers
        if tensor.name in pretrained and not out_of_range
    )
    try:
        marks = plan_marks(layout.main_size, clients, cycles, config.watermark, sensitivity)
    except InputError as error:
        problems.append(str(error))
    if marks and batches and not out_of_range and ":" in task.model:  # The built-in models start untrained.
        measure = partial(validators.measure_shift, spare, layout, weights, batches)
        shift = measure(marks, levels if config.watermark.fingerprint else ())
        if pretrained and shift.is_costly and not config.watermark.needs_marks:
            marks, shift = NO_MARKS, measure(NO_MARKS, levels)
        if pretrained and (harm := shift.harm()):
            problems.append(harm)
    _refuse(problems)

    symmetries = Symmetries(unknown=tuple(model.state_dict()))
    if calls:
        symmetries = derive(spare, *calls[0].args, **calls[0].kwargs)
    fixed, frozen = fixed_of(model, layout), [*(each.base for each in adapters), *anchors(layout, adapters)]
    answer = None
    if calls and ":" in task.model:
        with torch.random.fork_rng(devices=[]):
            twin = build_model(task.model, data.sample_shape, len(data.labels))
            answer = make_known_answer(spare, twin, layout, fixed, calls[0])
    return Plan(
        data=data,
        objective=task.objective or (inheritance.kit.terms.objective if inheritance else "classification"),
        metrics=tuple(name for name in config.evaluation.names if name in trial.metrics),
        notes=(*data.notes, *trial.notes),
        averaged=tuple(name for name in moving if name in layout.spans and "running_" not in name),
        layout=layout,
        symmetries=symmetries,
        adapters=adapters,
        marks=marks or NO_MARKS,
        levels=levels,
        shift=shift,
        weights=weights,
        frozen={name: fixed[name].float().contiguous().numpy() for name in frozen},
        fixed=serialise(fixed | bases),
        known_answer=answer,
        code=gather_code(config),
        after=inheritance.predecessor if inheritance else None,
    )


def _moving(trial: Trial, patterns: list[str]) -> dict[str, torch.Tensor]:
    """What the short round changed without a gradient, and what the settings say that training will."""
    state, names = trial.model.state_dict(keep_vars=True), list(trial.moved)
    for pattern in patterns:
        if not (matches := [name for name in state if fnmatchcase(name, pattern)]):
            raise InputError(f"task.averaged: {pattern!r} matches no tensor of the model's state dict.")
        names += matches
    return {
        name: state[name]
        for name in names
        if not (isinstance(state[name], torch.nn.Parameter) and state[name].requires_grad)
    }


def _refuse(problems: list[str]) -> None:
    if problems:
        more = [f"There are {len(problems) - MOST_PROBLEMS} more."] * (len(problems) > MOST_PROBLEMS)
        raise InputError(
            "\n  ".join(["The model cannot be protected as it is:", *problems[:MOST_PROBLEMS], *more])
        )
