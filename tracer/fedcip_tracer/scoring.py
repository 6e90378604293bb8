"""Correlates a suspect's residuals with patterns, one layer at a time."""

from collections.abc import Sequence
from itertools import groupby
from math import ceil

import numpy as np
from numpy.typing import NDArray

from fedcip_common.crypto import keys
from fedcip_common.model.layout import Floats, Layout
from fedcip_common.watermark.fingerprints import PATTERN_SD, Fingerprints, Pattern, Segment

MOST_VALUES = 2**31
"""In all patterns of one kind. Past it, each carrier is scored on a secret share of its blocks."""


class Scorer:
    """An independent pattern's score exceeds |z| with chance under 2 exp(-z**2 / 2)."""

    def __init__(self, key: bytes, layout: Layout, patterns: Sequence[Pattern]) -> None:
        fingerprints = Fingerprints(key, layout)
        self._layout, self._keys = layout, [fingerprints.coarse_key(pattern) for pattern in patterns]
        share = min(1, MOST_VALUES / max(1, len(patterns) * fingerprints.size))
        self._segments: dict[str, list[Segment]] = {}
        for name, group in groupby(fingerprints.segments, lambda segment: segment.tensor.name):
            segments = list(group)
            order = np.argsort(keys.stream(keys.derive(key, "scored", name), 4 * len(segments)).view("<u4"))
            self._segments[name] = [segments[index] for index in order[: ceil(share * len(segments))]]

    def sums(self, name: str, rows: Sequence[Floats]) -> NDArray[np.float64]:
        """For each of these residuals of a carrier: its products with the patterns, and last with itself."""
        distinct = {id(row): row for row in rows}
        sums, origin = np.zeros((len(self._keys) + 1, len(distinct))), self._layout.spans[name].start
        streams = [*map(keys.Stream, self._keys)]
        for segment in self._segments.get(name, ()):
            part = np.stack(
                [row[segment.start - origin : segment.stop - origin] for row in distinct.values()]
            )
            for products, stream in zip(sums, streams, strict=False):
                products += part @ stream.read(segment.size, segment.offset).astype(np.float32)
            sums[:-1] -= 127.5 * part.sum(1, np.float64)
            sums[-1] += np.einsum("rv,rv->r", part, part, dtype=np.float64)
        return sums[:, [list(distinct).index(id(row)) for row in rows]]


def scores(sums: NDArray[np.float64]) -> NDArray[np.float64]:
    """For each pattern and residual, from the sums over all carriers."""
    lengths = np.sqrt(np.where(sums[-1] > 1e-60, sums[-1], np.inf))
    return np.asarray(sums[:-1] / (PATTERN_SD * lengths))


def distinct(sums: NDArray[np.float64]) -> NDArray[np.float64]:
    """Without the residuals that repeat another."""
    return sums[:, np.sort(np.unique(sums[-1], return_index=True)[1])]
