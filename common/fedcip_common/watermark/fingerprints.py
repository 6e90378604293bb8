"""Fingerprints: the keyed noise that the server adds to each delivery, under encryption."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import log2, sqrt
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedcip_common.crypto import keys
from fedcip_common.model.layout import BLOCK, Floats, Integers, Layout, Tensor, Weights

TRAINING_STRENGTH = 0.1
FINAL_STRENGTH = 0.2
"""The pattern's RMS, as a share of its layer's."""
MAX_BLOCKS = 22
LEVELS_PER_OCTAVE = 4
LOWEST_RMS = 2.0**-14
"""As a share of the tensor's scale. It keeps the pattern of a layer of zeros some steps wide."""
PATTERN_SD = sqrt((256**2 - 1) / 12)


def rms(values: Any) -> float:
    """Of an array, or of a torch tensor on its own device."""
    flat = values.reshape(-1)
    return sqrt(float(flat @ flat) / len(flat))


def measure_levels(layout: Layout, weights: Mapping[str, Any]) -> tuple[int, ...]:
    """Each carrier's RMS to the nearest quarter of an octave, which is all that the server learns of it."""
    return tuple(
        round(LEVELS_PER_OCTAVE * log2(max(rms(weights[tensor.name]), LOWEST_RMS * 2.0**tensor.exponent)))
        for tensor in layout.carriers
    )


def levels_fit(layout: Layout, levels: tuple[int, ...]) -> bool:
    return len(levels) == len(layout.carriers) and all(
        log2(tensor.step) <= level / LEVELS_PER_OCTAVE <= log2(tensor.limit)
        for tensor, level in zip(layout.carriers, levels, strict=True)
    )


class Pattern(NamedTuple):
    """Which delivery a fingerprint is for."""

    client: str
    checkpoint: int | None = None
    """None for a final copy."""
    branch: int = 0


@dataclass(frozen=True)
class Segment:
    """Consecutive positions that lie in one block and one carrier."""

    tensor: Tensor
    start: int
    stop: int


class Fingerprints:
    """A pattern covers the carriers' positions in a secret choice of blocks, in order of position."""

    def __init__(self, key: bytes, layout: Layout) -> None:
        self._key, self._layout = key, layout
        runs = [
            Segment(tensor, max(span.start, block * BLOCK), min(span.stop, (block + 1) * BLOCK))
            for tensor in layout.carriers
            for span in [layout.spans[tensor.name]]
            for block in range(span.start // BLOCK, (span.stop - 1) // BLOCK + 1)
        ]
        blocks = np.unique([run.start // BLOCK for run in runs])
        if blocks.size > MAX_BLOCKS:
            blocks = blocks[keys.draw_distinct(keys.derive(key, "blocks"), blocks.size, MAX_BLOCKS)]
        chosen = set(blocks.tolist())
        self.runs = [run for run in runs if run.start // BLOCK in chosen]
        self.size = sum(run.stop - run.start for run in self.runs)

    def coarse(self, pattern: Pattern) -> NDArray[np.uint8]:
        """The pattern's leading bytes, which the tracer scores."""
        return keys.stream(self._pattern_key("coarse", pattern), self.size)

    def blocks(self, pattern: Pattern, levels: tuple[int, ...]) -> dict[int, Integers]:
        """What to add to each block, in steps."""
        # The fine part fills the gaps between the 256 coarse values, so that a client sees no lattice.
        fine = keys.stream(self._pattern_key("fine", pattern), 2 * self.size).view("<u2")
        coarse = self.coarse(pattern)
        strength = FINAL_STRENGTH if pattern.checkpoint is None else TRAINING_STRENGTH
        amplitudes = {
            tensor.name: sqrt(3) * strength * 2 ** (level / LEVELS_PER_OCTAVE) / tensor.step
            for tensor, level in zip(self._layout.carriers, levels, strict=True)
        }
        blocks: dict[int, Integers] = {}
        for run, part in self._parts():
            number, offset = divmod(run.start, BLOCK)
            uniform = (coarse[part].astype(np.int32) << 16 | fine[part]) + (0.5 - 2**23)
            block = blocks.setdefault(number, np.zeros(BLOCK, np.int32))
            block[offset : offset + uniform.size] = np.rint(uniform * (amplitudes[run.tensor.name] / 2**23))
        return blocks

    def applied(self, weights: Weights, pattern: Pattern, levels: tuple[int, ...]) -> Weights:
        """What the recipient decrypts, if the server adds the pattern to these weights."""
        steps = self._layout.to_steps(weights)
        for number, addition in self.blocks(pattern, levels).items():
            block = steps[number * BLOCK : (number + 1) * BLOCK]
            block += addition[: block.size]
        return self._layout.from_steps(steps)

    def gather(self, weights: Mapping[str, Floats]) -> Floats:
        """The values under the pattern, with zero where `weights` lacks the tensor."""
        values = np.zeros(self.size, np.float32)
        flat = {name: tensor.reshape(-1) for name, tensor in weights.items()}
        for run, part in self._parts():
            if run.tensor.name in flat:
                origin = self._layout.spans[run.tensor.name].start
                values[part] = flat[run.tensor.name][run.start - origin : run.stop - origin]
        return values

    def _parts(self) -> Iterator[tuple[Segment, slice]]:
        done = 0
        for run in self.runs:
            yield run, slice(done, done := done + run.stop - run.start)

    def _pattern_key(self, part: str, pattern: Pattern) -> bytes:
        client, checkpoint, branch = pattern
        labels = client, "final" if checkpoint is None else checkpoint, *([branch] if branch else [])
        return keys.derive(self._key, part, *labels)
