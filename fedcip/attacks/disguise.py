"""Shuffles, flips and rescales a model's channels, leaving what it computes as it was."""

import numpy as np

from fedcip_common.model.layout import Weights
from fedcip_common.model.symmetry import Symmetries

LARGEST_FACTOR = 3.0


def disguise(
    weights: Weights,
    symmetries: Symmetries,
    rng: np.random.Generator,
    *,
    shuffle: bool = True,
    flip: bool = True,
    rescale: bool = True,
) -> Weights:
    """Draw one of the model's symmetries at random and apply it to a copy of the whole state dict."""
    result = {name: values.copy() for name, values in weights.items()}
    for scaling in symmetries.scalings:
        factors = np.ones(scaling.size, np.float32)
        if flip and scaling.signs:
            factors *= rng.choice([-1, 1], scaling.size)
        if rescale and scaling.magnitudes:
            factors *= LARGEST_FACTOR ** rng.uniform(-1, 1, scaling.size)
        if (factors != 1).any():
            for term in scaling.terms:
                result[term.tensor] = term.applied(result[term.tensor], factors)
    for permutation in symmetries.permutations if shuffle else ():
        order = rng.permuted(np.arange(permutation.size).reshape(permutation.parts, -1), axis=1).reshape(-1)
        for axis in permutation.axes:
            result[axis.tensor] = axis.reordered(result[axis.tensor], order)
    return result
