"""Scores the views of a suspect against the training deliveries' patterns, which training feeds back."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from math import inf, sqrt

import numpy as np

from fedcip_common.bound import LOOSEST_BOUND, score_threshold
from fedcip_common.model.layout import Floats, Weights
from fedcip_tracer.candidates import possible_training_deliveries
from fedcip_tracer.evidence import Evidence
from fedcip_tracer.measurement import Scores
from fedcip_tracer.residuals import Carrier, Residuals
from fedcip_tracer.score_tables import Table, table_of
from fedcip_tracer.scoring import Scorer

CLEAR = 10
"""With no score this high, a suspect is also searched in the slower ways."""
LATEST = 8
"""So many checkpoints are tried as the origin of a suspect's rows."""

Group = tuple[list[Weights], Callable[[Weights], Weights]]
"""Views of a suspect, and what a checkpoint would look like if it were seen in the same way."""


class DeliverySearch:
    """Safe to share between threads."""

    def __init__(self, evidence: Evidence, carriers: dict[str, Carrier]) -> None:
        self._evidence, self._carriers = evidence, carriers
        self._pools = possible_training_deliveries(evidence.ledger.history, evidence.schedule)
        self._deliveries = [pattern for pool in self._pools for pattern in pool]
        self.scorer = Scorer(evidence.secret.fingerprint_key, evidence.terms.layout, self._deliveries)
        self._table = partial(table_of, carriers, self.scorer)

    def search(self, plain: Table, groups: list[Group], highest_final: float) -> Scores:
        """`plain` has the views' scores against the first model."""
        found = self._score(plain, owners_z=np.empty((len(plain), 0)))
        if not (owners_copy := self._evidence.owners_copy):
            return found
        # Negative scores count only beside a positive one, which the slower searches may yet find.
        negative = found.negative if highest_final < CLEAR else {}
        if max([*found.z.values(), *negative.values(), 0]) >= _lowest_threshold(found.tests):
            found = self._without_feedback(plain, groups, owners_copy)
        for slower in (self._with_checkpoints, self._beside_checkpoints_rows, self._beside_a_blend):
            if max([highest_final, *found.z.values()]) < CLEAR:
                for group in groups:
                    found = slower(found, group, owners_copy)
        return found

    def _score(self, z: Table, owners_z: Table) -> Scores:
        """Each delivery singly, and each client's pooled.

        Training pulls against the noise that it was sent, so what it feeds back into everyone's model scores
        below zero, and a delivery itself above. What the owner's copy scores either way is taken off.
        """
        both, residuals = np.hstack([z, owners_z]), z.shape[1]
        best: tuple[dict[str, float], ...] = ({}, {})
        tests = 0
        for name, z in self._pooled(both):
            tests += len(z) * residuals
            own, fed_back = z[:, :residuals], np.abs(z[:, residuals:]).max(1, initial=0)
            for highest, signed in zip(best, (own, -own), strict=True):
                highest[name] = max(highest.get(name, 0.0), float((signed.max(1) - fed_back).max()))
        return Scores(best[0], tests, best[1])

    def _pooled(self, z: Table) -> Iterator[tuple[str, Table]]:
        """For each pool, its client, and its deliveries' rows with one more for them all together."""
        done = 0
        for pool in self._pools:
            singly = z[done : (done := done + len(pool))]
            yield pool[0].client, np.vstack([singly, singly.sum(0) / sqrt(len(pool))])

    def _without_feedback(self, plain: Table, groups: list[Group], owners_copy: Weights) -> Scores:
        """No score is higher than with all checkpoints taken away. That leaves a delivery's own pattern, and
        removes what the others' left in the model, which the difference of two models brings out."""

        def table(views: list[Weights], seen_alike: Callable[[Weights], Weights]) -> Table:
            models = self._checkpoints(seen_alike, owners_copy)

            def choose(name: str, each: Residuals) -> list[Floats]:
                return [each.after_all([model[name] for model in models]), self._carriers[name].fed_back]

            return self._table(views, choose)

        both = np.hstack([table(*group) for group in groups])
        found = self._score(plain, both[:, 1::2])
        highest, lowest = dict.fromkeys(found.z, 0.0), dict.fromkeys(found.z, 0.0)
        for name, z in self._pooled(both[:, ::2]):
            highest[name], lowest[name] = (
                max(highest[name], float(z.max())),
                min(lowest[name], float(z.min())),
            )
        return Scores(
            {name: min(z, highest[name]) for name, z in found.z.items()},
            found.tests,
            {name: min(z, -lowest[name]) for name, z in found.negative.items()},
        )

    def _checkpoints(self, seen_alike: Callable[[Weights], Weights], owners_copy: Weights) -> list[Weights]:
        """From the first model to the owner's copy."""
        earlier = self._evidence.earlier()
        return [
            *map(seen_alike, (self._evidence.initial, *(earlier[n] for n in sorted(earlier)), owners_copy))
        ]

    def _with_checkpoints(self, found: Scores, group: Group, owners_copy: Weights) -> Scores:
        """Without the model under it, a faint pattern is plain. Each delivery gets the lower of two scores.

        One takes away the checkpoints up to the delivery's own, which owe nothing to its pattern. It still
        holds what later models in the suspect have learnt from that pattern. The other takes away all the
        checkpoints, and with them that feedback, but may plant some if the suspect was edited.
        """
        (views, seen_alike), numbers = group, sorted(self._evidence.earlier())
        models = self._checkpoints(seen_alike, owners_copy)
        table = self._table(views, lambda name, each: each.after_each([model[name] for model in models]))
        z, best = table.reshape(len(self._deliveries), len(views), len(models)), dict(found.z)
        for pattern, each in zip(self._deliveries, z, strict=True):
            own = np.searchsorted(numbers, pattern.checkpoint or 0, side="right")
            best[pattern.client] = max(
                best[pattern.client], float(np.minimum(each[:, own], each[:, -1]).max())
            )
        return Scores(best, found.tests + len(self._deliveries) * len(views), found.negative)

    def _beside_checkpoints_rows(self, found: Scores, group: Group, owners_copy: Weights) -> Scores:
        """With the lower of two scores, as above. The rows must be those of the delivery's own checkpoint:
        any later one's have learnt from the patterns, and would plant them in a suspect."""
        (views, seen_alike), earlier = group, self._evidence.earlier()
        numbers, best, tests = sorted(earlier)[-LATEST:], dict(found.z), found.tests
        if not numbers:
            return found
        models = [*map(seen_alike, (*map(earlier.__getitem__, numbers), owners_copy))]

        def choose(name: str, residuals: Residuals) -> list[Floats]:
            layers = [model[name] for model in models]
            return [
                row
                for n in range(len(numbers))
                for row in residuals.beside_rows_of(layers[n], layers[n + 1 :])
            ]

        table = self._table(views, choose)
        z = table.reshape(len(self._deliveries), len(views), len(numbers), 2).min(3).max(1)
        for pattern, each in zip(self._deliveries, z, strict=True):
            if pattern.checkpoint in numbers:
                best[pattern.client] = max(
                    best[pattern.client], float(each[numbers.index(pattern.checkpoint)])
                )
                tests += len(views)
        return Scores(best, tests, found.negative)

    def _beside_a_blend(self, found: Scores, group: Group, owners_copy: Weights) -> Scores:
        """Each client's deliveries, pooled. A wrong fit plants whatever the updates hold of a pattern. So
        that is taken off, and where it is more than chance, as under weight decay, no score counts."""
        (views, seen_alike), best = group, dict(found.z)
        models, tests = (
            self._checkpoints(seen_alike, owners_copy),
            found.tests + len(self._pools) * len(views),
        )
        table = self._table(
            views, lambda name, each: [each.beside_rows_of_a_blend([m[name] for m in models])]
        )
        pooled = [(name, float(z[-1].max())) for name, z in self._pooled(table)]
        if any(z >= _lowest_threshold(tests) for _, z in pooled):
            updates = self._in_updates(models)
            if np.abs(updates).max() < _lowest_threshold(updates.size):
                for (name, z), (_, held) in zip(pooled, self._pooled(updates), strict=True):
                    best[name] = max(best[name], z - float(np.abs(held[-1]).max()))
        return Scores(best, tests, found.negative)

    def _in_updates(self, models: list[Weights]) -> Table:
        """The deliveries' scores in the change from each of these models to the next."""

        def table(before: Weights, after: Weights) -> Table:
            return self._table([after], lambda name, each: [each.after_all([before[name]])])

        return np.hstack([table(*pair) for pair in pairwise(models)])


def _lowest_threshold(tests: int) -> float:
    """No audit finds anything in a score below it."""
    return score_threshold(tests, LOOSEST_BOUND) or inf
