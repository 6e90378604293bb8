"""Fingerprints: the keyed noise that the server adds to each delivery, under encryption."""

from bisect import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from math import log2, sqrt
from typing import Any, NamedTuple

import numpy as np

from fedcip_common.crypto import keys
from fedcip_common.model.layout import BLOCK, Integers, Layout, Tensor, Weights

TRAINING_SHARE = 0.5
"""A training delivery's pattern is this much of a final copy's."""
LEVELS_PER_OCTAVE = 4
LEVEL_ZERO = 0.2
FEWEST_STEPS = 3.2
"""The RMS of the faintest pattern."""
PATTERN_SD = sqrt((256**2 - 1) / 12)


def rms(values: Any) -> float:
    """Of an array, or of a torch tensor on its own device."""
    flat = values.reshape(-1)
    return sqrt(float(flat @ flat) / len(flat))


def strength_of(level: int) -> float:
    """The RMS of a final copy's pattern in a carrier."""
    return LEVEL_ZERO * 2 ** (level / LEVELS_PER_OCTAVE)


def level_of(tensor: Tensor, strength: float) -> int:
    """To the nearest quarter of an octave, which is all that the server learns of a carrier."""
    bounded = min(max(strength, FEWEST_STEPS * tensor.step), LEVEL_ZERO * tensor.limit)
    return round(LEVELS_PER_OCTAVE * log2(bounded / LEVEL_ZERO))


def levels_fit(layout: Layout, levels: tuple[int, ...]) -> bool:
    return len(levels) == len(layout.carriers) and all(
        level_of(tensor, 0) <= level <= level_of(tensor, tensor.limit)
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
    block: int
    start: int
    stop: int
    offset: int
    """How many of the pattern's values come before it."""

    @property
    def size(self) -> int:
        return self.stop - self.start


class Fingerprints:
    """A pattern covers the carriers, in order of position. Any segment of it can be made by itself."""

    def __init__(self, key: bytes, layout: Layout) -> None:
        self._key, self._layout = key, layout
        starts = [block.start for block in layout.blocks]
        pieces = [
            (tensor, number, max(span.start, starts[number]), min(span.stop, layout.blocks[number].stop))
            for tensor in sorted(layout.carriers, key=lambda tensor: layout.spans[tensor.name].start)
            for span in [layout.spans[tensor.name]]
            for number in range(bisect(starts, span.start) - 1, bisect(starts, span.stop - 1))
        ]
        blocks = np.unique([number for _, number, _, _ in pieces])
        if layout.most_blocks and blocks.size > layout.most_blocks:
            blocks = blocks[keys.draw_distinct(keys.derive(key, "blocks"), blocks.size, layout.most_blocks)]
        chosen, self.size = set(blocks.tolist()), 0
        self.segments: list[Segment] = []
        for tensor, number, start, stop in pieces:
            if number in chosen:
                self.segments.append(Segment(tensor, number, start, stop, self.size))
                self.size += stop - start

    def coarse_key(self, pattern: Pattern) -> bytes:
        """Its stream is the pattern's leading bytes, which the tracer scores."""
        return self._pattern_key("coarse", pattern)

    def blocks(self, pattern: Pattern, levels: tuple[int, ...]) -> Iterator[tuple[int, Integers]]:
        """Each block's number and what to add to it, in steps and in order."""
        coarse_key, fine_key = self.coarse_key(pattern), self._pattern_key("fine", pattern)
        share = 1 if pattern.checkpoint is None else TRAINING_SHARE
        amplitudes = {
            tensor.name: sqrt(3) * share * strength_of(level) / tensor.step
            for tensor, level in zip(self._layout.carriers, levels, strict=True)
        }
        for number, segments in groupby(self.segments, lambda segment: segment.block):
            span = self._layout.blocks[number]
            block = np.zeros(max(BLOCK, span.stop - span.start), np.int32)
            for each in segments:
                coarse = keys.stream(coarse_key, each.size, each.offset)
                # The fine part fills the gaps between the 256 coarse values, so a client sees no lattice.
                fine = keys.stream(fine_key, 2 * each.size, 2 * each.offset).view("<u2")
                uniform = (coarse.astype(np.int32) << 16 | fine) + (0.5 - 2**23)
                uniform *= amplitudes[each.tensor.name] / 2**23
                block[each.start - span.start :][: each.size] = np.rint(uniform, out=uniform)
            yield number, block

    def applied(self, weights: Weights, pattern: Pattern, levels: tuple[int, ...]) -> Weights:
        """What the recipient decrypts, if the server adds the pattern to these weights."""
        steps = self._layout.to_steps(weights)
        for number, addition in self.blocks(pattern, levels):
            block = steps[self._layout.blocks[number]]
            block += addition[: block.size]
        return self._layout.from_steps(steps)

    def _pattern_key(self, part: str, pattern: Pattern) -> bytes:
        client, checkpoint, branch = pattern
        labels = client, "final" if checkpoint is None else checkpoint, *([branch] if branch else [])
        return keys.derive(self._key, part, *labels)
