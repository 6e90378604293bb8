"""Which of a suspect's tensors may be which of the model's, going by names, shapes and order alone."""

import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import prod

import numpy as np

from fedcip_common.model.layout import Floats
from fedcip_tracer.realign.frame import Frame
from fedcip_tracer.suspect.loading import Suspect
from fedcip_tracer.suspect.stored import Stored

_OPTIMISER_STATE = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg")


@dataclass(frozen=True)
class Source:
    """A tensor of the suspect's, with its axes in the order that torch would have."""

    key: str
    axes: tuple[int, ...]
    stored: Stored = field(compare=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stored.shape[axis] for axis in self.axes)

    @property
    def is_turned(self) -> bool:
        return self.axes != tuple(sorted(self.axes))

    def read(self) -> Floats:
        return np.ascontiguousarray(self.stored.read().transpose(self.axes))


def sources(suspect: Suspect) -> Iterator[Source]:
    """Each tensor as it is, then turned from the layout of Keras and JAX: taps, inputs, outputs."""
    keys = sorted(suspect.tensors, key=lambda key: key.endswith(_OPTIMISER_STATE))
    for turned in (False, True):
        for key in keys:
            stored = suspect.tensors[key]
            rank = len(stored.shape)
            if rank > 1:
                yield Source(
                    key, (rank - 1, rank - 2, *range(rank - 2)) if turned else tuple(range(rank)), stored
                )


def match_blind(suspect: Suspect, frames: Mapping[str, Frame]) -> dict[str, Source]:
    """The best guess that can be made without the owner's copy. Shapes must agree exactly."""
    by_shape: dict[tuple[int, ...], list[Source]] = {frame.shape: [] for frame in frames.values()}
    for source in sources(suspect):
        by_shape.get(source.shape, []).append(source)
    # A square matrix fits either way round, so it goes the way of the others.
    votes = Counter(s.is_turned for shape, found in by_shape.items() if shape[0] != shape[1] for s in found)
    turned = votes[True] > votes[False]
    by_shape = {shape: [s for s in found if s.is_turned == turned] for shape, found in by_shape.items()}

    # `1.weight` also ends `block.1.weight`, so only the prefix that explains the most names is trusted.
    named: dict[str, dict[str, Source]] = {}
    for name, frame in frames.items():
        for source in by_shape[frame.shape]:
            key = source.key.replace("/", ".")
            if key.endswith(name) and not key.removesuffix(name)[-1:].isdigit():
                named.setdefault(key.removesuffix(name), {})[name] = source
    guesses = max(named.values(), key=len, default={})

    taken = {source.key for source in guesses.values()}
    for shape, found in by_shape.items():
        left = [source for source in found if source.key not in taken]
        if _is_numbered([source.key for source in left]):
            left.sort(key=lambda source: _natural(source.key))
        names = [name for name, frame in frames.items() if frame.shape == shape and name not in guesses]
        guesses |= dict(zip(names, left, strict=False))
    return guesses


def without(suspect: Suspect, keys: Container[str]) -> Suspect:
    """What is left to search for another copy of the model. An optimiser's state is none."""
    left = (key for key in suspect.tensors if key not in keys and not key.endswith(_OPTIMISER_STATE))
    return replace(suspect, tensors={key: suspect.tensors[key] for key in left})


def is_repacked(suspect: Suspect, shapes: Iterable[tuple[int, ...]]) -> bool:
    """Whether each of these tensors that the file lacks has a counterpart in it of just the right size:
    flattened, in four bits to a value, or stacked by direction as ONNX's recurrent layers are."""
    held = {tuple(sorted(stored.shape)) for stored in suspect.tensors.values()}
    lacked = {prod(shape) for shape in shapes if tuple(sorted(shape)) not in held}
    sizes = set[int]()
    for stored in suspect.tensors.values():
        shape, size = stored.shape, prod(stored.shape)
        if len(shape) == 3 and shape[0] <= 2:
            sizes.add(size // max(shape[0], 1))
        elif shape[1:] in ((), (1,)):
            sizes |= {size, 2 * size}
        elif 8 * size in lacked and stored.raw().dtype == np.int32:
            sizes.add(8 * size)
    return bool(lacked) and lacked <= sizes


def _is_numbered(keys: list[str]) -> bool:
    """Safetensors sorts its keys as text, which puts `arr_10` before `arr_2`."""
    return keys == sorted(keys)


def _natural(key: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", key)]
