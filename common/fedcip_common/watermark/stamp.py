"""Tells a member's copy from other weights, with no key. No I/O.

A model that starts from a member's copy carries that member's fingerprint for ever, and so does every copy of
it. Two signs stop that mistake:

1. A member *stamps* its final copy with a faint public pattern, which outlasts conversion and light tuning.
2. Whatever a member decrypts is whole fixed-point steps. The owner's export is moved off them.

Neither is evidence. Anyone can add or remove them, and the tracer only discounts the stamp.
"""

from collections.abc import Mapping
from math import sqrt

import numpy as np

from fedcip_common.crypto import keys
from fedcip_common.model.layout import FRACTION_BITS, Floats, Layout, Tensor, Weights
from fedcip_common.watermark.fingerprints import rms

STRENGTH = 0.04
"""The stamp's RMS, as a share of its layer's. A large layer reaches HIGHEST_SCORE with less."""
HIGHEST_SCORE = 20
THRESHOLD = 6.5
"""Chance passes it once in ten billion tries."""
LONGEST = 2**18
"""The stamp covers so many of a tensor's first values."""
FEWEST = 64
"""Values, for a tensor to be judged."""


def stamp_carriers(layout: Layout) -> tuple[Tensor, ...]:
    """None if the model is too small for a stamp to be found."""
    reach = sqrt(sum(_intended(tensor.size) ** 2 for tensor in layout.main_carriers))
    return layout.main_carriers if reach > THRESHOLD else ()


def stamped(layout: Layout, weights: Weights) -> Weights:
    """The stamp's carriers, moved along the pattern until their correlation with it is just as intended."""
    result = {}
    for tensor in stamp_carriers(layout):
        result[tensor.name] = weights[tensor.name].copy()
        values = result[tensor.name].reshape(-1)[:LONGEST]
        values += np.float32(round(_change(values) / tensor.step) * tensor.step) * stamp_pattern(values.size)
    return result


def stamp_size(carrier: Floats) -> float:
    """The RMS of what stamping would add."""
    values = carrier.reshape(-1)[:LONGEST]
    return abs(_change(values)) * sqrt(values.size / carrier.size)


def _change(values: Floats) -> float:
    return (_intended(values.size) - _score(values)) * rms(values) / sqrt(values.size)


def copied_tensors(state: Mapping[str, Floats]) -> list[str]:
    """The matrices that come from a model that some federation sent to a member."""
    matrices = {name: each.reshape(-1)[:LONGEST] for name, each in state.items() if _is_judged(each)}
    scores = {name: _score(values) for name, values in matrices.items()}
    # Layers that are copies of one another count once.
    distinct = {score: _intended(matrices[name].size) for name, score in scores.items()}
    pooled = sum(score * weight for score, weight in distinct.items()) / (
        np.linalg.norm([*distinct.values()]) or 1
    )
    return [
        name
        for name, score in scores.items()
        if score > THRESHOLD or (pooled > THRESHOLD and score > 2) or _is_in_whole_steps(matrices[name])
    ]


def between_steps(values: Floats) -> Floats:
    """For the owner's export. In a matrix of whole steps, the smallest value moves by a 256th of a step."""
    if not (_is_judged(values) and _is_in_whole_steps(values.reshape(-1)[:LONGEST])):
        return values
    moved = values.copy()
    moved.flat[np.abs(values.reshape(-1)[:LONGEST]).argmin()] += 2.0 ** (-FRACTION_BITS - 8)
    return moved


def _is_judged(values: Floats) -> bool:
    return values.ndim > 1 and values.size >= FEWEST and bool(np.isfinite(values.reshape(-1)[:LONGEST]).all())


def _is_in_whole_steps(values: Floats) -> bool:
    """Half precision and quantisation leave coarser steps, and so does float32 itself for large values."""
    steps = values.astype(np.float64) * 2**FRACTION_BITS
    if (steps % 1).any() or not 0 < np.median(np.abs(values)) < 2 or np.abs(values).max() > 2**20:
        return False
    whole = steps.astype(np.int64)
    unit = int(np.gcd.reduce(whole))  # A narrow tensor has a larger step, as has one that began above 1.
    is_fine = unit == 1 or np.abs(whole).max() > unit * 2**9
    return bool(is_fine and 0.35 < (whole // unit % 2).mean() < 0.65)


def _intended(size: int) -> float:
    return min(STRENGTH * sqrt(size), HIGHEST_SCORE)


def _score(values: Floats) -> float:
    length = float(np.linalg.norm(values.astype(np.float64)))
    return float(values.astype(np.float64) @ stamp_pattern(values.size)) / length if length else 0.0


def stamp_pattern(size: int) -> Floats:
    signs = keys.stream(keys.derive(bytes(keys.KEY_BYTES), "stamp", size), size) & 1
    return signs.astype(np.float32) * 2 - 1
