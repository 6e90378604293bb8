"""Takes low-rank adapters back out of a suspect in which they were merged into their frozen bases.

A merged weight less its base is `scale * up @ down`. The owner's `up` solves that for the suspect's `down`,
and the other way round. As in realignment, the owner's copy is blanked at the marked positions first.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import pairwise

import numpy as np

from fedcip_common.kit.terms import Adapter, Terms
from fedcip_common.model.layout import Floats, Integers, Weights
from fedcip_common.watermark.fingerprints import rms
from fedcip_tracer.realign.frame import LARGEST_GROUP, frames
from fedcip_tracer.realign.matching import Source, sources
from fedcip_tracer.realign.views import matched, targets_of
from fedcip_tracer.suspect.loading import Suspect
from fedcip_tracer.suspect.stored import Stored

SAMPLE = 64
"""A weight is recognised by a corner of this size."""
NEAR = 0.7
"""A merged weight differs from its base by less than this share of the base."""
UNTOUCHED = 0.1
"""What a fingerprint may add to a merged weight, as a share of the adapter's own change."""
ROUNDING = 0.05
"""A difference with less than this share along a head's rows has had that part removed."""


class Unmerger:
    def __init__(self, terms: Terms, initial: Weights, owners_copy: Weights, hidden: Integers) -> None:
        self._terms, self._initial = terms, initial
        self._ours = {
            name: owners_copy[name].copy() for each in terms.adapters for name in (each.down, each.up)
        }
        for tensor, _, indices in terms.layout.locate(hidden):
            if tensor.name in self._ours:
                self._ours[tensor.name].flat[indices] = 0

    def of_suspect(self, suspect: Suspect) -> tuple[Weights, Callable[[Weights], Weights]]:
        """The adapters that were found merged or factorised anew, and how a checkpoint's would be found."""
        losses: dict[str, Callable[[Floats], Floats]] = {}
        weights, found = _merged_weights(suspect, self._terms, self._initial, self._ours), Weights()
        for adapter in self._terms.adapters:
            down, up, base = self._ours[adapter.down], self._ours[adapter.up], self._initial[adapter.base]
            product, change = up @ down, weights.get(adapter.base, base) - base
            # Some layers store their weights transposed, and a square one does not show it.
            fits = [each for each in (change, change.T) if each.shape == product.shape]
            change = max([*fits, *_products(suspect, product, len(down))], key=partial(_likeness, product))
            if change.any():
                found |= self._factors(adapter, change)
            if adapter.scale and adapter.base in weights:
                ours, theirs = base + adapter.change(self._ours), weights[adapter.base]
                losses[adapter.base] = left_by_unmixing(
                    *(each.T if adapter.turned else each for each in (ours, theirs))
                )
        return found, partial(self._of_checkpoint, losses)

    def _of_checkpoint(self, losses: Mapping[str, Callable[[Floats], Floats]], model: Weights) -> Weights:
        found = Weights()
        for adapter in self._terms.adapters:
            change = model[adapter.up] @ model[adapter.down]
            if left := losses.get(adapter.base):
                ours = self._ours[adapter.up] @ self._ours[adapter.down]
                change = ours + left(change - ours)
            found |= self._factors(adapter, change)
        return found

    def _factors(self, adapter: Adapter, change: Floats) -> Weights:
        down, up = self._ours[adapter.down], self._ours[adapter.up]
        product = up @ down
        scale = float(np.vdot(change, product)) / max(float(np.vdot(product, product)), 1e-30) or 1
        factors = {adapter.down: np.linalg.pinv(up) @ change, adapter.up: change @ np.linalg.pinv(down)}
        return {name: (values / scale).astype(np.float32) for name, values in factors.items()}


def left_by_unmixing(ours: Floats, theirs: Floats) -> Callable[[Floats], Floats]:
    """Undoing a rotation within a head also removes whatever of a difference lies along that head's rows.
    This does the same to another difference, if it was done to that of these two."""
    (rows, columns), difference = ours.shape, theirs - ours

    def along(bases: Floats, matrix: Floats) -> Floats:
        heads = matrix.reshape(len(bases), -1, columns)
        return np.asarray(heads @ bases @ bases.swapaxes(1, 2)).reshape(matrix.shape)

    for size in range(min(LARGEST_GROUP, columns // 2), 1, -1):
        if rows % size == 0:
            first = np.linalg.qr(ours[:size].T)[0]
            if rms(along(first[None], difference[:size])) < ROUNDING * rms(difference[:size]):
                bases = np.linalg.qr(ours.reshape(-1, size, columns).swapaxes(1, 2))[0]
                return lambda other: other - along(bases, other)
    return lambda other: other


def _likeness(product: Floats, change: Floats) -> float:
    return abs(float(np.vdot(change, product))) / (rms(change) or 1)


def _products(suspect: Suspect, product: Floats, rank: int) -> Iterator[Floats]:
    """Of the pair of neighbouring tensors that is most like this adapter, if it has another rank."""
    matrices = [each for _, each in sorted(suspect.tensors.items()) if len(each.shape) == 2]
    pairs = [
        (up, down)
        for neighbours in pairwise(matrices)
        for up, down in (neighbours, neighbours[::-1])
        if (up.shape[0], down.shape[1]) == product.shape
        and rank != up.shape[1] == down.shape[0] < min(product.shape)
    ]

    def likeness(pair: tuple[Stored, Stored]) -> float:
        return _likeness(product[:SAMPLE, :SAMPLE], pair[0].read()[:SAMPLE] @ pair[1].read()[:, :SAMPLE])

    if pairs:
        up, down = max(pairs, key=likeness)
        yield up.read() @ down.read()


def _merged_weights(suspect: Suspect, terms: Terms, initial: Weights, adapters: Weights) -> Weights:
    """The suspect's counterparts of the bases, realigned if need be. Those that equal them are left out."""
    frozen = {
        each.name: initial[each.name]
        for each in terms.layout.tensors
        if each.role == "fixed" and each.name in initial
    }
    shapes = {each.shape for each in frozen.values()}
    corners = {
        each: each.read()[:SAMPLE, :SAMPLE].copy() for each in sources(suspect) if each.shape in shapes
    }
    guesses = {name: guess for name, values in frozen.items() if (guess := _guess(corners, name, values))}
    wanted = {
        each.base: each
        for each in terms.adapters
        if each.base in guesses and not np.array_equal(guesses[each.base].read(), frozen[each.base])
    }
    if not wanted:
        return {}
    changes = {name: adapter.change(adapters) for name, adapter in wanted.items() if adapter.scale}
    noise = {
        name: UNTOUCHED * rms(changes[name]) if name in changes else NEAR * rms(frozen[name])
        for name in wanted
    }
    places = frames(terms.layout, terms.symmetries)
    reference = {name: values + changes.get(name, 0) for name, values in frozen.items()}
    targets = targets_of(reference, {}, places, noise)
    found = {name: guesses[name].read() for name in wanted}
    weights, doubtful, _ = matched(suspect, places, targets, guesses, found, list(wanted))
    return {name: values for name, values in weights.items() if name not in doubtful}


def _guess(corners: dict[Source, Floats], name: str, values: Floats) -> Source | None:
    """The nearest tensor, under whatever name. If none is near, the one whose name ends most like this."""
    corner = values[:SAMPLE, :SAMPLE]
    distances = {each: rms(theirs - corner) for each, theirs in corners.items() if each.shape == values.shape}
    if near := [each for each, distance in distances.items() if distance < NEAR * rms(corner)]:
        return min(near, key=distances.__getitem__)
    return max(distances, key=lambda each: _shared_ending(name, each.key), default=None)


def _shared_ending(*names: str) -> list[bool]:
    ours, theirs = ([part for part in reversed(name.split(".")) if part != "base_layer"] for name in names)
    return list(map(str.__eq__, ours, theirs, strict=False))
