"""A client's mark: how it is read, and what an update must hold to write it. No I/O."""

from dataclasses import dataclass
from math import sqrt

import numpy as np
import torch
from numpy.typing import NDArray

from fedcip_client.weights import Flat
from fedcip_common.kit.terms import Terms
from fedcip_common.model.layout import Integers, Tensor, Weights
from fedcip_common.watermark.fingerprints import rms
from fedcip_common.watermark.marks import chance, mark_bits

FEWEST_STEPS = 64
"""Of a mark, even in a layer of zeros."""
FADED = 0.01
"""A mark that chance would match this often is gone. The tracer asks for a billion times less."""


@dataclass(frozen=True)
class Region:
    """A client's positions, and the key of the bits that it writes there."""

    terms: Terms
    positions: Integers
    mark_key: bytes

    def bits(self, cycle: int) -> NDArray[np.int8]:
        bits: NDArray[np.int8] = mark_bits(self.mark_key, self.positions.size, [cycle])[0]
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

    def write(
        self, update: torch.Tensor, received: Flat, trained: Flat, share: float, cycle: int, is_new: bool
    ) -> None:
        """Put the mark of `cycle` into an update of steps, on its device."""
        layout, watermark, all_bits = self.terms.layout, self.terms.watermark, self.bits(cycle)
        for tensor, inside, indices in layout.locate(self.positions):
            at, bits = (torch.as_tensor(each, device=update.device) for each in (indices, all_bits[inside]))
            before, after = received[tensor.name][at], trained[tensor.name][at]
            if watermark.alpha is None or watermark.beta is None:
                # Not weighted, so that the sum lands on it.
                change = self._strength(tensor, trained[tensor.name]) * bits - before
            elif is_new:
                change = share * (after + watermark.beta * (bits - after.sign()) - before)  # FFWM1
            else:
                change = share * (watermark.alpha * bits - before)  # FFWM2
            update[layout.spans[tensor.name]][at] = (change / tensor.step).round().int()

    def _strength(self, tensor: Tensor, values: torch.Tensor) -> float:
        # Marks raise the RMS that sets the next marks. This takes their part out again.
        marks = self.terms.marks
        unmarked = rms(values) / sqrt(1 + (marks.strength**2 - 1) * marks.marked)
        return min(max(marks.strength * unmarked, FEWEST_STEPS * tensor.step), tensor.limit)
