"""Builds the first model and checks it against the settings and the data, before any key is made."""

import secrets
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from fedcip.describe import describe
from fedcip.symmetries import derive
from fedcip_client.data import load_dataset
from fedcip_client.models import build_model
from fedcip_client.partitions import owners
from fedcip_client.state import fixed_of, serialise, weights_of
from fedcip_client.task import extend_import_path
from fedcip_client.training import as_input
from fedcip_common.config import Config, LocalSettings, Share
from fedcip_common.errors import InputError
from fedcip_common.layout import Layout, Weights
from fedcip_common.marks import MarkPlan, plan_marks
from fedcip_common.symmetry import Symmetries


@dataclass(frozen=True)
class Blueprint:
    sample_shape: tuple[int, ...]
    labels: tuple[str, ...]
    layout: Layout
    symmetries: Symmetries
    marks: MarkPlan
    weights: Weights
    fixed: bytes
    """The tensors that never travel, as a safetensors file."""


def draw_up(config: Config) -> Blueprint:
    task, federation = config.task, config.federation
    dataset = load_dataset(task.dataset, task.data_dir)
    owners(dataset.train.y, share_of(config, 0), federation.seed)
    shape = dataset.train.x.shape[1:]
    extend_import_path(local_settings(config, None).import_path)
    with torch.random.fork_rng(devices=[]):
        _seed_secretly()
        model = build_model(task.model, shape, len(dataset.labels)).cpu()
    if next(model.parameters(), None) is None:
        raise InputError(f"task.model: {task.model} has no parameters.")
    example = as_input(dataset.train.x[:2], model)
    _try_out(model, example, len(dataset.labels))

    layout = describe(model)
    marks = plan_marks(
        layout.carrier_size, len(federation.clients), federation.schedule.final_cycle, config.watermark.bits
    )
    weights = weights_of(model, layout)
    if broken := [name for name, values in weights.items() if not torch.as_tensor(values).isfinite().all()]:
        raise InputError(f"task.model: NaN or infinity cannot be encrypted, and is in {', '.join(broken)}.")
    fixed = serialise(fixed_of(model, layout))
    return Blueprint(shape, dataset.labels, layout, derive(model, example), marks, weights, fixed)


def share_of(config: Config, index: int) -> Share:
    task = config.task
    return Share(
        index=index,
        of=len(config.federation.clients),
        partition=task.partition,
        concentration=task.concentration,
    )


def local_settings(config: Config, share: Share | None) -> LocalSettings:
    """What a client's `client.toml` starts as."""
    task = config.task
    return LocalSettings(
        dataset=task.dataset,
        data_dir=task.data_dir,
        device=config.training.device,
        import_path=[*task.import_path, str(Path.cwd())] if ":" in task.model else [],
        keep_received=config.simulation.keep_received,
        share=share,
    )


def _seed_secretly() -> None:
    """Fill the whole state of torch's Mersenne Twister. A seed has 32 bits, and a server could try all."""
    torch.manual_seed(secrets.randbits(63))
    state, words = torch.get_rng_state(), 624
    header = 24  # The seed, two flags and an index come before the words, which are 64 bits wide.
    state[header : header + 8 * words].view(torch.int64).copy_(
        torch.tensor([secrets.randbits(32) for _ in range(words)])
    )
    torch.set_rng_state(state)


def _try_out(model: nn.Module, example: torch.Tensor, classes: int) -> None:
    try:
        with torch.no_grad():
            shape = tuple(model.eval()(example).shape)
    except Exception as error:  # The model is the user's code, and may raise anything.
        raise InputError(f"task.model fails on a batch of shape {tuple(example.shape)}: {error}") from error
    if len(shape) != 2 or shape[1] < classes:
        raise InputError(f"task.model gives outputs of shape {shape}, and the data has {classes} classes.")
