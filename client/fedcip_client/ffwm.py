"""Turns local training into an update that carries the client's mark. No I/O."""

from dataclasses import dataclass
from math import sqrt

import numpy as np
from numpy.typing import NDArray

from fedcip_common.fingerprints import LOWEST_RMS, rms
from fedcip_common.layout import Floats, Integers, Weights
from fedcip_common.marks import chance, mark_bits
from fedcip_common.terms import Terms

STRENGTH = 2.0
"""A marked weight's size, in units of the RMS of its layer's unmarked weights."""
FADED = 0.01
"""A mark that chance would match this often is gone. The tracer asks for a billion times less."""


@dataclass(frozen=True)
class Region:
    """A client's positions, and the key of the bits that it writes there."""

    terms: Terms
    positions: Integers
    mark_key: bytes

    def bits(self, cycle: int) -> NDArray[np.int8]:
        bits: NDArray[np.int8] = mark_bits(self.mark_key, self.positions.size, cycle)[-1]
        return bits

    def matches(self, weights: Weights, cycle: int) -> int:
        return int((np.sign(self.terms.layout.gather(weights, self.positions)) == self.bits(cycle)).sum())

    def lingering(self, received: Weights, standing: tuple[int, ...]) -> tuple[int, ...]:
        """The standing marks that may survive an update. The default form overwrites them outright."""
        if self.terms.watermark.alpha is None:
            return ()
        return tuple(
            cycle for cycle in standing if chance(self.matches(received, cycle), self.positions.size) < FADED
        )

    def update(
        self,
        received: Weights,
        trained: Weights,
        share: float,
        cycle: int,
        is_new: bool,
        rng: np.random.Generator,
    ) -> Integers:
        """`share * (trained - received)` in grid steps, with the mark of `cycle` written into it."""
        layout, watermark = self.terms.layout, self.terms.watermark
        update = layout.change_to_grid(received, trained, share, rng)
        before, after = layout.gather(received, self.positions), layout.gather(trained, self.positions)
        bits = self.bits(cycle)
        if watermark.alpha is None or watermark.beta is None:
            change = self._strengths(trained) * bits - before  # Not weighted, so that the sum lands on it.
        elif is_new:
            change = share * (after + watermark.beta * (bits - np.sign(after)) - before)  # FFWM1
        else:
            change = share * (watermark.alpha * bits - before)  # FFWM2
        for tensor, inside, _ in layout.locate(self.positions):
            update[self.positions[inside]] = np.rint(change[inside] / tensor.step)
        return update

    def _strengths(self, trained: Weights) -> Floats:
        # Marks raise the RMS that sets the next marks. This takes their part out again.
        unmarked = 1 / sqrt(1 + (STRENGTH**2 - 1) * self.terms.marks.marked)
        strengths = np.empty(self.positions.size, np.float32)
        for tensor, inside, _ in self.terms.layout.locate(self.positions):
            floor = LOWEST_RMS * 2.0**tensor.exponent
            strengths[inside] = np.clip(STRENGTH * unmarked * rms(trained[tensor.name]), floor, tensor.limit)
        return strengths
