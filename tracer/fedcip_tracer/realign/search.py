"""Realigns a whole model: finds each layer among the suspect's tensors, and passes orders on to its neighbours."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from math import log, prod

import numpy as np

from fedcip_common.layout import Integers, Weights
from fedcip_tracer.realign.frame import Frame
from fedcip_tracer.realign.matching import Source, sources
from fedcip_tracer.realign.pairing import Pairing, assign
from fedcip_tracer.realign.scales import Table, Target
from fedcip_tracer.suspect import Suspect, limits

CONVINCING = 0.35
"""How much of the way from chance to a perfect correlation ends the search for a layer."""


def realign(
    suspect: Suspect,
    frames: Mapping[str, Frame],
    targets: Mapping[str, Target],
    guesses: Mapping[str, Source],
    wanted: set[str],
) -> Weights:
    """The restored blocks of those `wanted` tensors that the suspect has."""
    search = _Search(list(sources(suspect)), guesses)
    # The way back serves the layers that had no settled neighbour on the way out.
    for name in [*targets, *reversed(list(targets))]:
        if name not in search.settled:
            search.place(frames[name], targets[name])

    restored = {}
    for name, (source, pairing) in search.best.items():
        taken = any(other != name and search.best[other][0].key == source.key for other in search.settled)
        if name in wanted and (name in search.settled or (name in guesses and not taken)):
            pairing.polish([search.prior(pairing, side) for side in (0, 1)])
            restored[name] = pairing.restored(pairing.orders)
    return restored


def _lead(pairing: Pairing) -> float:
    return (pairing.correlation - pairing.chance) / max(1 - pairing.chance, 0.05)


class _Search:
    def __init__(self, available: list[Source], guesses: Mapping[str, Source]) -> None:
        self.available, self.guesses = available, guesses
        self.best: dict[str, tuple[Source, Pairing]] = {}
        self.settled: set[str] = set()
        self.evidence: dict[int, dict[str, Table]] = defaultdict(dict)
        """What each layer says of each of the model's permutations."""
        self.tried: set[tuple[str, Source, int, bytes]] = set()

    def place(self, frame: Frame, target: Target) -> None:
        for source in self._candidates(frame):
            pairing = Pairing(frame, target, frame.fold(source.read()))
            for side, order in self._starts(pairing):
                attempt = (frame.name, source, side, order.tobytes())
                if attempt not in self.tried:
                    self.tried.add(attempt)
                    pairing.search(side, order)
                    if _lead(pairing) > CONVINCING:
                        break
            if frame.name not in self.best or pairing.correlation > self.best[frame.name][1].correlation:
                self.best[frame.name] = source, pairing
                if _lead(pairing) > CONVINCING:
                    self.settled.add(frame.name)
                    break
        if frame.name in self.best:
            self._share(self.best[frame.name][1])

    def _candidates(self, frame: Frame) -> list[Source]:
        taken = {self.best[name][0].key for name in self.settled}
        fitting = [
            source for source in self.available if source.key not in taken and frame.admits(source.shape)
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
        prior = np.zeros((pairing.target.values.shape[side], pairing.block.shape[side]))
        for link in pairing.frame.sides[side].links:
            span = slice(link.start, link.start + link.size)
            part = prior if link.size == len(prior) else prior[span, span]
            for name, evidence in self.evidence[link.permutation].items():
                if name != pairing.frame.name and evidence.shape == part.shape:
                    part += evidence
        return prior if prior.any() else None
