"""Realigns a whole model: finds each layer in the suspect, and passes its orders on to its neighbours."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from heapq import nlargest
from math import log, prod
from typing import NamedTuple

import numpy as np

from fedcip_common.model.layout import Floats, Integers, Weights
from fedcip_tracer.realign.frame import Frame
from fedcip_tracer.realign.matching import Source, sources
from fedcip_tracer.realign.mixing import Unmixer
from fedcip_tracer.realign.pairing import Pairing, assign
from fedcip_tracer.realign.scales import Table, Target
from fedcip_tracer.suspect import limits
from fedcip_tracer.suspect.loading import Suspect

CONVINCING = 0.35
"""The lead that ends the search for a layer."""
PROMISING = 0.6
"""A start that is worth following at once. Between unrelated layers, the promise is about 0.3."""
LONG_SHOTS = 2
"""How many of the other starts are followed. This bounds the time spent on an unrelated model."""
UNMIXED_CANDIDATES = 4
"""As many as one attention layer has matrices."""


class _Start(NamedTuple):
    """A tensor of the suspect's, and a guess at the order of one of its sides."""

    promise: float
    source: Source
    pairing: Pairing
    side: int
    order: Integers


def realign(
    suspect: Suspect,
    frames: Mapping[str, Frame],
    targets: Mapping[str, Target],
    guesses: Mapping[str, Source],
    wanted: set[str],
) -> tuple[Weights, set[str], dict[str, str]]:
    """The restored blocks of the `wanted` tensors that beat chance, the doubtful ones, and their keys."""
    search = _Search(list(sources(suspect)), guesses)
    # Where attention is rotated, only the layers around it show the order of the residual stream.
    names = sorted(targets, key=lambda name: frames[name].may_be_attention or frames[name].is_thin)
    # The way back serves the layers that had no settled neighbour on the way out.
    for name in [*names, *reversed(names)]:
        if name not in search.settled:
            search.place(frames[name], targets[name])

    restored = {name: block for name, (_, block) in search.unmixed.items() if name in wanted}
    for name, (source, pairing) in search.best.items():
        if name in wanted - restored.keys() and (
            name in search.settled or (pairing.lead > 0 and source.key not in search.taken)
        ):
            pairing.polish([search.prior(pairing, side) for side in (0, 1)])
            restored[name] = pairing.restored()
    found = search.best | search.unmixed
    return restored, restored.keys() - search.settled, {name: found[name][0].key for name in restored}


class _Search:
    def __init__(self, available: list[Source], guesses: Mapping[str, Source]) -> None:
        self.available, self.guesses = available, guesses
        self.best: dict[str, tuple[Source, Pairing]] = {}
        self.unmixed: dict[str, tuple[Source, Floats]] = {}
        self.settled: set[str] = set()
        self.taken: set[str] = set()
        """The suspect's keys for the settled layers."""
        self.evidence: dict[int, dict[str, Table]] = defaultdict(dict)
        """What each layer says of each of the model's permutations."""
        self.latest: dict[int, Integers] = {}
        """The order that was last settled for each number of channels."""
        self.usual: dict[int, Counter[bytes]] = defaultdict(Counter)
        """How often each order was settled, likewise."""
        self.tried: set[tuple[str, Source, int, bytes]] = set()

    def place(self, frame: Frame, target: Target) -> None:
        name = frame.name
        if self._unmix(frame, target):
            return
        for _, source, pairing, side, order in self._chosen_starts(frame, target):
            pairing.search(side, order)
            if name not in self.best or pairing.lead > self.best[name][1].lead:
                self.best[name] = source, pairing
            if pairing.lead > CONVINCING:
                self.settled.add(name)
                self.taken.add(source.key)
                self.latest |= {frame.sides[side].size: pairing.orders[side] for side in pairing.moving[::-1]}
                for side in pairing.moving:
                    self.usual[frame.sides[side].size][pairing.orders[side].tobytes()] += 1
                break
        if name in self.best:
            self._share(self.best[name][1])

    def _unmix(self, frame: Frame, target: Target) -> bool:
        """With one side in an order that other layers have."""
        if not frame.is_unknown or target.values.shape[2] > 1:
            return False
        unmixers = Unmixer(target, 1), Unmixer(target, 0)
        for source in self._candidates(frame)[:UNMIXED_CANDIDATES]:
            if source.shape != frame.shape:
                continue
            block = frame.fold(source.read())
            for side, size in enumerate(block.shape[:2]):
                usual = [np.frombuffer(each, np.int64) for each, _ in self.usual[size].most_common(2)]
                for order in (*usual, np.arange(size)):
                    attempt = (frame.name, source, -1 - side, order.tobytes())
                    if attempt in self.tried or order.max() >= size:
                        continue
                    self.tried.add(attempt)
                    if (restored := unmixers[side].unmixed(block.take(order, side))) is not None:
                        self.unmixed[frame.name] = source, restored
                        self.settled.add(frame.name)
                        self.taken.add(source.key)
                        return True
        return False

    def _chosen_starts(self, frame: Frame, target: Target) -> Iterator[_Start]:
        long_shots: list[_Start] = []
        for source in self._candidates(frame):
            pairing = Pairing(frame, target, frame.fold(source.read()))
            for side, order in self._starts(pairing):
                attempt = (frame.name, source, side, order.tobytes())
                if attempt in self.tried:
                    continue
                self.tried.add(attempt)
                start = _Start(pairing.promise(side, order), source, pairing, side, order)
                if start.promise > PROMISING:
                    yield start
                else:
                    long_shots = nlargest(LONG_SHOTS, [*long_shots, start], key=lambda shot: shot.promise)
        yield from long_shots

    def _candidates(self, frame: Frame) -> list[Source]:
        fitting = [
            source for source in self.available if source.key not in self.taken and frame.admits(source.shape)
        ]
        guess = self.guesses.get(frame.name)
        if guess and guess.key.endswith(frame.name):
            fitting = [source for source in fitting if source.shape == frame.shape]
        fitting.sort(
            key=lambda source: (
                source != guess,
                not source.key.endswith(frame.name),
                source.is_turned,
                abs(log(prod(source.shape) / prod(frame.shape))),
            )
        )
        return fitting[: limits.MAX_CANDIDATES]

    def _starts(self, pairing: Pairing) -> Iterator[tuple[int, Integers]]:
        if len(pairing.moving) < 2:
            fixed = int(pairing.moving != [1])
            yield fixed, pairing.unmoved[fixed]
            return
        for side in (1, 0):
            if (prior := self.prior(pairing, side)) is not None:
                yield side, assign(prior)
            # With no graph to go by, the layer before is the likeliest neighbour.
            elif (order := self.latest.get(pairing.frame.sides[side].size)) is not None:
                yield side, order.clip(max=pairing.block.shape[side] - 1)
        for side in (1, 0):
            yield side, pairing.guess(side)
        for side in (1, 0):
            yield side, pairing.unmoved[side]

    def _share(self, pairing: Pairing) -> None:
        for side in pairing.moving:
            if links := pairing.frame.sides[side].links:
                evidence = pairing.evidence(side, pairing.orders)
                for link in links:
                    span = slice(link.start, link.start + link.size)
                    whole = link.size == len(evidence)
                    self.evidence[link.permutation][pairing.frame.name] = (
                        evidence if whole else evidence[span, span]
                    )

    def prior(self, pairing: Pairing, side: int) -> Table | None:
        """What the other layers say of one side's order."""
        if not pairing.frame.sides[side].links:
            return None
        prior = np.zeros((pairing.target.values.shape[side], pairing.block.shape[side]))
        for link in pairing.frame.sides[side].links:
            span = slice(link.start, link.start + link.size)
            part = prior if link.size == len(prior) else prior[span, span]
            for name, evidence in self.evidence[link.permutation].items():
                if name != pairing.frame.name and evidence.shape == part.shape:
                    part += evidence
        return prior if prior.any() else None
