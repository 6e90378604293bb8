"""Takes low-rank adapters back out of a suspect in which they were merged into their frozen bases.

A merged weight less its base is `scale * up @ down`. The owner's `up` solves that for the suspect's `down`,
and the other way round. As in realignment, the owner's copy is blanked at the marked positions first.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from fedcip_common.kit.terms import Adapter
from fedcip_common.model.layout import Floats, Weights
from fedcip_common.watermark.fingerprints import rms
from fedcip_tracer.residuals import Mask
from fedcip_tracer.suspect.loading import Suspect

SAMPLE = 64
"""A weight is recognised by a corner of this size."""
NEAR = 0.7
"""A merged weight differs from its base by less than this share of the base."""


def unmerged(
    suspect: Suspect,
    adapters: Sequence[Adapter],
    bases: Weights,
    owners_copy: Weights | None,
    marked: Mapping[str, Mask],
) -> Weights:
    if owners_copy is None:
        return {}
    shapes = {tuple(sorted(bases[adapter.base].shape)) for adapter in adapters}
    corners = {
        name: stored.read()[:SAMPLE, :SAMPLE].copy()
        for name, stored in suspect.tensors.items()
        if tuple(sorted(stored.shape)) in shapes
    }
    found = {}
    for adapter in adapters:
        change = _change(suspect, corners, bases[adapter.base])
        if change is None:
            continue
        down, up = (owners_copy[name] * ~marked[name] for name in (adapter.down, adapter.up))
        product = up @ down
        # Some layers store their weights transposed, and a square one does not show it.
        fits = [each for each in (change, change.T) if each.shape == product.shape]
        change = max(fits, key=lambda each: abs(float(np.vdot(each, product))))
        if scale := float(np.vdot(change, product)) / max(float(np.vdot(product, product)), 1e-30):
            found[adapter.down] = (np.linalg.pinv(up) @ change / scale).astype(np.float32)
            found[adapter.up] = (change @ np.linalg.pinv(down) / scale).astype(np.float32)
    return found


def _change(suspect: Suspect, corners: Weights, base: Floats) -> Floats | None:
    """The suspect's weight that is nearest to this base, under whatever name, less the base."""
    corner, nearest = base[:SAMPLE, :SAMPLE], []
    for name, values in corners.items():
        for turned, each in enumerate((values, values.T)):
            if suspect.tensors[name].shape[:: -1 if turned else 1] == base.shape:
                nearest.append((rms(each - corner), name, turned))
    if not nearest or not 0 < (best := min(nearest))[0] < NEAR * rms(corner):
        return None
    weight = suspect.tensors[best[1]].read()
    return (weight.T if best[2] else weight) - base
