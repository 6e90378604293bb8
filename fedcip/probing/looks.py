"""Asks block by block, and scores after each. Scores decide only when to stop, and never what is asked."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from fedcip.probing.inputs import Batch, packed
from fedcip.probing.journal import Journal
from fedcip.probing.prober import Prober
from fedcip.probing.suspects import Suspect
from fedcip_common.bound import score_threshold
from fedcip_common.model.layout import Weights
from fedcip_tracer.measurement import Scores
from fedcip_tracer.patterns import PatternSearch
from fedcip_tracer.transcripts import LOOKS, Record, Transcript

SMALLEST_BLOCK, GROWTH = 16, 0.25
PROMISING = 0.55
"""As a share of the threshold. While anyone else scores so high, one name is not the end."""
ROOM = 8
"""Probing goes on until its names would hold in an audit that shares its bound among so many transcripts."""


@dataclass(frozen=True)
class Look:
    number: int = 0
    answers: int = 0
    scores: Scores = field(default_factory=Scores)
    threshold: float = np.inf
    direction: Weights = field(default_factory=dict, repr=False)

    def above(self, share: float = 1) -> set[str]:
        return {name for name, z in self.scores.z.items() if z >= share * self.threshold}


class Looks:
    def __init__(
        self,
        prober: Prober,
        patterns: PatternSearch,
        journal: Journal,
        queries: int,
        bound: float,
        say: Callable[[str], None] = lambda line: None,
    ) -> None:
        """Those that the journal has are taken again, without a query."""
        self._prober, self._patterns, self.journal = prober, patterns, journal
        self._queries, self._bound, self._say = queries, bound, say
        self.last = self.best = Look()
        self._catch_up()

    @property
    def queries_left(self) -> int:
        return self._queries - self.journal.answered

    @property
    def is_over(self) -> bool:
        ample = score_threshold(ROOM * self.last.scores.tests, self._bound) or np.inf
        promising = self.last.above(PROMISING)
        suffices = promising and all(self.last.scores.z[name] >= ample for name in promising)
        return bool(suffices) or self.last.answers >= self._queries or self.last.number == LOOKS

    def pending(self, count: int) -> tuple[list[int], Batch]:
        """Those that wait for an answer, or else about `count` new ones. None if the samples give no more."""
        if self.journal.answered == self.last.answers and not self.journal.pending(1)[0]:
            self.journal.add(self._prober.draw(min(count, self.queries_left)))
        return self.journal.pending(self.queries_left)

    def ask(self, suspect: Suspect) -> None:
        while not self.is_over:
            numbers, batch = self.pending(max(SMALLEST_BLOCK, int(GROWTH * self.last.answers)))
            waiting = iter(numbers)
            for answers in suspect.ask(batch) if numbers else ():
                self.journal.record((next(waiting), answer) for answer in answers)
            if self.journal.answered == self.last.answers:
                return
            self.look()

    def look(self) -> None:
        if self.last.number < LOOKS:
            self.journal.close_look()
            self._catch_up()

    def transcript(self, suspect: str) -> Transcript:
        """Up to the last look that named the most."""
        batches, answers = zip(*map(self.journal.look, range(1, self.best.number + 1)), strict=True)
        record = Record(
            suspect=suspect,
            form=self.journal.form,
            labels=tuple(self._prober.labels),
            answers=tuple(each for some in answers for each in some),
            looks=tuple(map(len, answers)),
        )
        return Transcript(record, packed(np.concatenate(batches)), self.best.direction)

    def _catch_up(self) -> None:
        for number in range(self.last.number + 1, self.journal.looks + 1):
            batch, answers = self.journal.look(number)
            direction = self._prober.take(batch, answers)
            scores = self._patterns.along(direction, LOOKS)
            threshold = score_threshold(scores.tests, self._bound) or np.inf
            self.last = Look(number, self.last.answers + len(batch), scores, threshold, direction)
            if len(self.last.above()) >= len(self.best.above()):
                self.best = self.last
            self._say(
                f"{self.last.answers:>7,} answers: the highest score is {max(scores.z.values()):.1f}, "
                f"and the threshold {threshold:.1f}."
            )
