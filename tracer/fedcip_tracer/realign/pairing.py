"""Finds the order of one block's rows and columns, by solving for each side in turn."""

from collections.abc import Sequence
from functools import cached_property
from math import inf, lgamma
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from fedcip_common.model.layout import Floats, Integers
from fedcip_tracer.realign.frame import Frame
from fedcip_tracer.realign.scales import SIDES, Factors, Table, Target, balance, products, ratio, scaled

Orders = tuple[Integers, Integers]
"""For each side: the suspect's channel that belongs in each of the owner's places."""

MOST_ROUNDS = 8
MOST_TAPS = 81
PROBED_CHANNELS = 32
FINGERPRINT_ENERGY = 0.04
"""A channel that is dead in the owner's copy still holds this share of the mean energy in a leaked one."""


def assign(evidence: Table) -> Integers:
    return np.asarray(linear_sum_assignment(evidence, maximize=True)[1], np.int64)


def _levelled(block: Floats, energy: Table, scalable: tuple[bool, bool]) -> Floats:
    """The block with equal energy in all channels: a form that no rescaling changes."""
    rows, columns = balance(energy, np.where(energy > 0, 1.1, 0.1), scalable)
    return scaled(block, (rows.astype(np.float32), columns.astype(np.float32)))


def _by_channel(block: Floats, side: int) -> Floats:
    return block.swapaxes(0, side).reshape(block.shape[side], -1)


def _cosines(ours: Floats, theirs: Floats) -> Table:
    lengths = [np.sqrt(np.einsum("ij,ij->i", rows, rows), dtype=np.float64) for rows in (ours, theirs)]
    return ratio((ours @ theirs.T).astype(np.float64), np.outer(*lengths))


def _likelihood(cosines: Table, values: Table | int) -> Table:
    """The log-likelihood ratio that two channels are one, up to a factor, given `values` numbers in each."""
    return -0.5 * values * np.log1p(-0.99 * np.minimum(cosines**2, 1))


def _signatures(block: Floats, side: int) -> Floats:
    """What can be said of each channel whatever the order and signs of the other side."""
    channels = block.swapaxes(0, side)
    if 1 < block.shape[2] <= MOST_TAPS:
        features = (channels.swapaxes(1, 2) @ channels).reshape(len(channels), -1)
    else:
        features = np.sort(np.abs(_by_channel(block, side)), axis=1)[:, ::-1]
    return np.asarray(features - features.mean(0), np.float32)


class _Fit(NamedTuple):
    orders: Orders
    factors: Factors
    evidence: dict[int, Table]
    """For the sides that neighbours share."""


class Pairing:
    """One of the suspect's blocks, held against one of the owner's."""

    def __init__(self, frame: Frame, target: Target, block: Floats) -> None:
        self.frame, self.target = frame, target
        self.moving = frame.moving
        # Empty channels take the places of those that the suspect lacks.
        padding = [
            (0, max(0, ours - theirs)) for ours, theirs in zip(target.values.shape, block.shape, strict=True)
        ]
        self.block = np.pad(block / (np.abs(block).max() or 1), padding)
        self.unmoved: Orders = (np.arange(frame.sides[0].size), np.arange(frame.sides[1].size))
        self.orders: Orders = self.unmoved
        self.correlation = 0.0
        self._fit: _Fit | None = None

    @cached_property
    def levelled(self) -> tuple[Floats, Floats]:
        energy, scalable = self.target.energy, self.target.scalable
        return (
            _levelled(self.target.values, energy + FINGERPRINT_ENERGY * energy.mean(), scalable),
            _levelled(self.block, products(self.block, self.block), scalable),
        )

    @property
    def chance(self) -> float:
        """The correlation that reordering can wring out of unrelated noise."""
        choices = sum(lgamma(self.block.shape[side] + 1) + self.block.shape[side] for side in self.moving)
        return float(np.sqrt(-np.expm1(-2 * choices / self.target.values.size)))

    @property
    def lead(self) -> float:
        """How much of the way from chance to a perfect correlation the best orders have come."""
        return (self.correlation - self.chance) / max(1 - self.chance, 0.05)

    def restored(self) -> Floats:
        return self.target.plainly_rescaled(self._arranged(self.orders), self._at(self.orders).factors)

    def _arranged(self, orders: Orders) -> Floats:
        return self.block.take(orders[0], 0).take(orders[1], 1)

    def evidence(self, side: int, orders: Orders) -> Table:
        """For each of the owner's channels against each of the suspect's, given a guess at both orders."""
        other, known = 1 - side, self._at(orders)
        if side in known.evidence:
            return known.evidence[side]
        theirs = SIDES[other].scaled(self.block.take(orders[other], other), known.factors[other])
        ours = _by_channel(self.target.values, side)
        evidence = _likelihood(_cosines(ours, _by_channel(theirs, side)), ours.shape[1])
        if self.frame.sides[side].links:
            known.evidence[side] = evidence
        return evidence

    def _at(self, orders: Orders) -> _Fit:
        """A search ends on orders that no longer change, and its neighbours then ask about those."""
        if not (self._fit and all(map(np.array_equal, self._fit.orders, orders, strict=True))):
            self._fit = _Fit(orders, self.target.fit(self._arranged(orders)), {})
        return self._fit

    def _rescaled(self, orders: Orders) -> Floats:
        return scaled(self._arranged(orders), self._at(orders).factors)

    def first_evidence(self, side: int, other_order: Integers, stride: int = 1) -> Table:
        """Likewise from the other side's order alone, with no scales fitted yet."""
        ours = _by_channel(self.levelled[0], side)[::stride]
        theirs = _by_channel(self.levelled[1].take(other_order, 1 - side), side)
        # The magnitudes still agree if the other side's signs were flipped.
        magnitudes = [np.abs(rows) - np.abs(rows).mean(1, keepdims=True) for rows in (ours, theirs)]
        unsigned = np.maximum(_cosines(*magnitudes), 0)
        return _likelihood(_cosines(ours, theirs), ours.shape[1]) + _likelihood(unsigned, ours.shape[1])

    def promise(self, side: int, order: Integers) -> float:
        """How far, given this order, a few channels of the other side prefer one partner to all the rest."""
        channels = self.frame.sides[1 - side].size
        if len(self.moving) < 2 or channels < 4:
            return inf
        evidence = np.sort(self.first_evidence(1 - side, order, -(-channels // PROBED_CHANNELS)))
        best, second, usual = evidence[:, [-1, -2, channels // 2]].T
        return float(ratio(best - second, second - usual).mean())

    def guess(self, side: int) -> Integers:
        """An order for one side that needs none for the other."""
        ours, theirs = (_signatures(block, side) for block in self.levelled)
        width = min(ours.shape[1], theirs.shape[1])
        return assign(_cosines(ours[:, :width], theirs[:, :width]))

    def search(self, side: int, order: Integers) -> None:
        """Start from an order for one side, and keep the outcome if it is the best so far."""
        orders = list(self.unmoved)
        orders[side] = order
        for turn in (1 - side, side, 1 - side) if len(self.moving) == 2 else self.moving:
            orders[turn] = assign(self.first_evidence(turn, orders[1 - turn]))
        best = 0.0
        for _ in range(MOST_ROUNDS):
            correlation = self.target.correlation(self._rescaled((orders[0], orders[1])))
            if correlation > self.correlation:
                self.orders, self.correlation = (orders[0], orders[1]), correlation
            if correlation < 1.02 * best or len(self.moving) < 2:
                return
            best = correlation
            for turn in (side, 1 - side):
                orders[turn] = assign(self.evidence(turn, (orders[0], orders[1])))

    def polish(self, priors: Sequence[Table | None]) -> None:
        """Let the neighbouring layers settle the channels that this one leaves in doubt."""
        for side in self.moving:
            if (prior := priors[side]) is not None:
                order = assign(self.evidence(side, self.orders) + prior)
                self.orders = (self.orders[0], order) if side else (order, self.orders[1])
