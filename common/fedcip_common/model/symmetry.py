"""The ways in which a model's channels can be changed without changing what it computes."""

from typing import Literal

import numpy as np

from fedcip_common.model.layout import Floats, Integers
from fedcip_common.schema import Schema


class Axis(Schema):
    """Where some channels lie in a tensor: from `start` on, each one fills `repeat` indices of an axis."""

    tensor: str
    axis: int
    start: int = 0
    """Above zero after a concatenation."""
    repeat: int = 1
    """Above one where a feature map was flattened."""

    def indices(self, channels: Integers) -> Integers:
        return (self.start + self.repeat * channels[:, None] + np.arange(self.repeat)).reshape(-1)

    def reordered(self, values: Floats, order: Integers) -> Floats:
        """A copy in which channel `i` is what channel `order[i]` was."""
        source = np.arange(values.shape[self.axis])
        source[self.indices(np.arange(order.size))] = self.indices(order)
        return values.take(source, self.axis)

    def scaled(self, values: Floats, factors: Floats) -> Floats:
        """A copy in which channel `i` is multiplied by `factors[i]`."""
        spread = np.ones(values.shape[self.axis], np.float32)
        spread[self.indices(np.arange(factors.size))] = factors.repeat(self.repeat)
        return values * spread.reshape(-1, *[1] * (values.ndim - self.axis - 1))


class Permutation(Schema):
    """Channels that may be put in any order, so long as all their axes follow."""

    size: int
    axes: tuple[Axis, ...]
    parts: int = 1
    """A channel must stay within its part, of this many equal ones. GroupNorm asks for that."""


Effect = Literal["multiply", "divide", "sign", "variance"]


class Term(Axis):
    """What a tensor must undergo when its channels are scaled."""

    effect: Effect
    epsilon: float = 0.0
    """What BatchNorm adds to a variance before it takes the root."""

    def applied(self, values: Floats, factors: Floats) -> Floats:
        match self.effect:
            case "multiply":
                return self.scaled(values, factors)
            case "divide":
                return self.scaled(values, np.reciprocal(factors))
            case "sign":
                return self.scaled(values, np.sign(factors))
            case "variance":
                epsilon = np.float32(self.epsilon)
                return self.scaled(values + epsilon, np.square(factors)) - epsilon


class Scaling(Schema):
    """Channels that may each be multiplied by a factor of their own."""

    size: int
    terms: tuple[Term, ...]
    signs: bool
    """Whether a factor may be negative. Not across a ReLU."""
    magnitudes: bool
    """Whether a factor may be other than 1 or -1. Not across a tanh."""


class Symmetries(Schema):
    """A model's channel symmetries, as far as its graph shows them."""

    permutations: tuple[Permutation, ...] = ()
    scalings: tuple[Scaling, ...] = ()
    unknown: tuple[str, ...] = ()
    """The tensors that may have symmetries besides these."""
