"""What is left of one of a suspect's layers when a reference is taken away, weighted to show a fingerprint.

Each residual is multiplied by the signal that it should hold, and divided by its noise. So layers can
simply be put end to end, and one that was put back or trained anew counts for nothing.

Nothing here sees a pattern or a key. So whatever is done to a residual, it stays independent of every pattern
that neither the suspect nor the references were made from, and the bound on an innocent's score holds.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import hypot
from typing import NamedTuple

import numpy as np

from fedcip_common.model.layout import Floats, Integers
from fedcip_common.watermark.fingerprints import TRAINING_SHARE, rms
from fedcip_common.watermark.stamp import LONGEST, stamp_pattern, stamp_size
from fedcip_tracer.linear import (
    LARGEST_SIDE,
    RowMix,
    beyond_the_first,
    leading,
    low_rank_spaces,
    unexplained,
    weighted,
)

LARGEST_SCALE = 1e3
BLEND_FITS = 2
UNTOUCHED = 1.5
"""A layer that differs from the owner's by less than so many fingerprints has had nothing cut out."""


@dataclass(frozen=True)
class Carrier:
    """What the owner knows of one."""

    initial: Floats
    owners_copy: Floats | None
    marked: Integers
    """Flat indices."""
    strength: float
    step: float
    is_stamped: bool

    @cached_property
    def noise(self) -> float:
        """The RMS by which an untouched final copy differs from the owner's."""
        if self.owners_copy is None or not self.is_stamped:
            return self.strength
        return hypot(self.strength, stamp_size(self.owners_copy))

    @cached_property
    def fed_back(self) -> Floats:
        """The owner's copy, searched as if it were a training delivery."""
        assert self.owners_copy is not None
        return Residuals(self, self.owners_copy).for_training[0]


class _Cut(NamedTuple):
    """How the rank of a layer's change from `base` was cut."""

    base: Floats
    rank: int
    project: Callable[[Floats], Floats]
    residual: Floats
    """Against the owner's change, cut alike."""


class Residuals:
    """Each list has the plain residual, and one for a rank that was cut. If none was, they are the same."""

    def __init__(self, carrier: Carrier, values: Floats) -> None:
        rows, self._strength = len(values), carrier.strength
        self._initial = initial = carrier.initial.reshape(rows, -1)
        self._owners = owners = None if carrier.owners_copy is None else carrier.owners_copy.reshape(rows, -1)
        self._values = values = _upright(values.reshape(rows, -1), initial if owners is None else owners)
        self._visible = (values != 0) & (np.abs(values - initial) > carrier.step)  # Not pruned or put back.
        self._visible.flat[carrier.marked] = False
        self._stamp = [_stamp(values)] if carrier.is_stamped else []
        self._rest, self._signal = None, carrier.strength
        if owners is not None:
            self._rest, shares = unexplained(values, [owners, owners - initial, *self._stamp], self._visible)
            self._signal *= abs(shares[0] + shares[1])  # A fingerprint is scaled with the change under it.

    @cached_property
    def for_final_copies(self) -> list[Floats]:
        """Against the owner's copy. It has learnt from training deliveries, and may plant their patterns."""
        if self._rest is None:
            return self.for_training
        plain = weighted(self._rest, self._visible, self._signal, whiten=self._is_touched)
        return [plain, self._cut.residual if self._cut else plain]

    @cached_property
    def for_training(self) -> list[Floats]:
        """Against the first model. A change of low rank counts where it leaves the owner's directions."""
        rest = unexplained(self._values, [self._initial, *self._stamp], self._visible)[0]
        plain = weighted(rest, self._visible, TRAINING_SHARE * self._signal)
        if self._owners is None or not (cut := self._cut):
            return [plain, plain]
        theirs, ours = self._values - cut.base, self._owners - cut.base
        left, right = leading(ours, min(3 * cut.rank, (min(ours.shape) + cut.rank) // 2))
        rest = (theirs - left @ (left.T @ theirs @ right) @ right.T) * self._visible
        kept = min(1, cut.rank / len(left) + cut.rank / len(right))
        return [plain, weighted(rest, self._visible, TRAINING_SHARE * self._strength * kept)]

    def beside_owners_rows(self) -> Floats:
        """For a final copy whose rank was cut, and which was then trained until no cut shows.

        Its rows are a mix of the owner's, and its fingerprint's rows are mixed alike. Training moves a layer
        mostly within the span of those rows, so the fingerprint is plain outside it.
        """
        if self._owners is None or not self._may_be_mixed:
            return self.for_final_copies[0]
        mix = self._mix_of(self._owners)
        return self._unmixed(mix, mix.rest * self._visible, self._strength)

    def beside_rows_of(self, checkpoint: Floats, later: Sequence[Floats]) -> list[Floats]:
        """Likewise for a delivery of this checkpoint. Then the same, with the later ones taken away."""
        if not self._may_be_mixed:
            return [np.zeros(self._values.size, np.float32)] * 2
        models = np.stack([checkpoint, *later]).reshape(-1, *self._values.shape)
        mix = self._mix_of(models[0])
        updates = [mix.rest_of_mixed(each) for each in np.diff(models, axis=0)]
        rests = mix.rest * self._visible, unexplained(mix.rest, updates, self._visible)[0]
        return [self._unmixed(mix, rest, TRAINING_SHARE * self._strength) for rest in rests]

    def beside_rows_of_a_blend(self, checkpoints: Sequence[Floats]) -> Floats:
        """Likewise for an average of deliveries, whose blend of the checkpoints is fitted."""
        if not self._may_be_mixed:
            return np.zeros(self._values.size, np.float32)
        models = np.stack(checkpoints).reshape(-1, *self._values.shape)
        blend, updates = models[-1], np.diff(models, axis=0)
        for _ in range(BLEND_FITS):
            mix = self._mix_of(blend)
            rest, shares = unexplained(mix.rest, [*map(mix.rest_of_mixed, updates)], self._visible)
            blend = blend + np.tensordot(np.array(shares, np.float32), updates, 1)
        return self._unmixed(mix, rest, TRAINING_SHARE * self._strength)

    def after_each(self, checkpoints: Sequence[Floats]) -> list[Floats]:
        """What is left when the first of these is taken away, then the first two, and so on."""
        return self._after(checkpoints, range(1, len(checkpoints) + 1))

    def after_all(self, checkpoints: Sequence[Floats]) -> Floats:
        return self._after(checkpoints, [len(checkpoints)])[0]

    def _after(self, checkpoints: Sequence[Floats], counts: Sequence[int]) -> list[Floats]:
        theirs, references = self._values, [each.reshape(self._values.shape) for each in checkpoints]
        if cut := self._cut:
            theirs, references = theirs - cut.base, [cut.project(each - cut.base) for each in references]
        updates = np.diff(references, axis=0, prepend=np.float32(0)) * self._visible
        return [*map(self._weighted_for_training, beyond_the_first(theirs * self._visible, updates, counts))]

    def _weighted_for_training(self, rest: Floats) -> Floats:
        return weighted(rest, self._visible, TRAINING_SHARE * self._signal)

    @cached_property
    def _is_touched(self) -> bool:
        return self._rest is not None and rms(self._rest) > UNTOUCHED * self._signal

    @property
    def _may_be_mixed(self) -> bool:
        return self._is_touched and 1 < min(self._values.shape) <= LARGEST_SIDE

    def _mix_of(self, reference: Floats) -> RowMix:
        """Of the whole layer or of its change, whichever leaves less."""
        fits = (
            RowMix(self._values, reference),
            RowMix(self._values - self._initial, reference - self._initial),
        )
        return min(fits, key=lambda fit: rms(fit.rest))

    def _unmixed(self, mix: RowMix, rest: Floats, strength: float) -> Floats:
        rest = weighted(rest, self._visible, strength).reshape(rest.shape)
        return (mix.unmixed(rest) * self._visible).reshape(-1)

    @cached_property
    def _cut(self) -> _Cut | None:
        if self._owners is None or not self._is_touched:
            return None
        for base in (np.zeros_like(self._initial), self._initial):
            if spaces := low_rank_spaces(self._values - base):
                return self._likelier_cut(base, self._owners, *spaces)
        return None

    def _likelier_cut(self, base: Floats, owners: Floats, left: Floats, right: Floats) -> _Cut:
        def from_the_left(change: Floats) -> Floats:
            return np.asarray(left @ (left.T @ change))

        def from_the_right(change: Floats) -> Floats:
            return np.asarray((change @ right) @ right.T)

        cuts = []
        for project in (from_the_left, from_the_right):
            references = [project(each) for each in (owners - base, *self._stamp)]
            rest, shares = unexplained(self._values - base, references, self._visible)
            residual = weighted(rest, self._visible, abs(shares[0]) * self._strength)
            cuts.append(_Cut(base, left.shape[1], project, residual))
        return max(cuts, key=lambda cut: rms(cut.residual))


def _upright(values: Floats, like: Floats) -> Floats:
    """With the sign of `like`, and at a scale at which no square leaves the range of float32."""
    ours, theirs = (float(np.abs(each).max()) for each in (like, values))
    if ours and theirs and not 1 / LARGEST_SCALE < ours / theirs < LARGEST_SCALE:
        values = values / np.float32(theirs) * np.float32(ours)
    return -values if np.vdot(values, like) < 0 else values


def _stamp(like: Floats) -> Floats:
    stamp, size = np.zeros_like(like), min(like.size, LONGEST)
    stamp.reshape(-1)[:size] = stamp_pattern(size)
    return stamp
