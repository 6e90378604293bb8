"""Scores the views of a suspect against every fingerprint of a federation."""

import numpy as np

from fedcip_common.model.layout import Weights
from fedcip_common.watermark.fingerprints import Pattern
from fedcip_tracer.deliveries import CLEAR, DeliverySearch, Group
from fedcip_tracer.evidence import Evidence
from fedcip_tracer.measurement import Scores
from fedcip_tracer.score_tables import Table, carriers_of, rows_of, table_of
from fedcip_tracer.scoring import Scorer, distinct, scores


class PatternSearch:
    """Safe to share between threads."""

    def __init__(self, evidence: Evidence) -> None:
        terms, history, key = evidence.terms, evidence.ledger.history, evidence.secret.fingerprint_key
        self._evidence, self._clients, self.carriers = evidence, list(history.members), carriers_of(evidence)
        # Every member is tested, whatever the ledger says: it may have been handed over before the end.
        finals = [
            Pattern(name, None, branch) for name in self._clients for branch in range(history.next_branch)
        ]
        self._final, self._training = (
            Scorer(key, terms.layout, finals),
            DeliverySearch(evidence, self.carriers),
        )

    def search(self, groups: list[Group]) -> tuple[Scores, Scores]:
        """Of final copies, and of training deliveries."""
        groups = [group for group in groups if group[0]]
        views, finals, deliveries = [view for some, _ in groups for view in some], [], []
        for name, rows in rows_of(
            self.carriers, views, lambda _, each: each.for_final_copies + each.for_training
        ):
            finals.append(self._final.sums(name, [row for each in rows for row in each]))
            deliveries.append(self._training.scorer.sums(name, [row for each in rows for row in each[2:]]))
        final = self._score_final(scores(distinct(np.sum(finals, 0))))
        final = self._beside_owners_rows(final, views)
        plain = scores(distinct(np.sum(deliveries, 0)))
        return final, self._training.search(plain, groups, max(final.z.values()))

    def along(self, direction: Weights, looks: int) -> Scores:
        """Of final copies, for a direction that probes gave. It was one of so many that might be scored."""
        sums = [self._final.sums(name, [direction[name].reshape(-1)]) for name in self.carriers]
        found = self._score_final(scores(np.sum(sums, 0)))
        return Scores(found.z, found.tests * looks)

    def _score_final(self, z: Table) -> Scores:
        highest = np.abs(z).reshape(len(self._clients), -1).max(1)
        return Scores(dict(zip(self._clients, highest.tolist(), strict=True)), z.size)

    def _beside_owners_rows(self, found: Scores, views: list[Weights]) -> Scores:
        """Its tests count even where they are not needed."""
        z = found.z
        if max(z.values()) < CLEAR and self._evidence.owners_copy:
            table = table_of(self.carriers, self._final, views, lambda _, each: [each.beside_owners_rows()])
            z = {name: max(z[name], score) for name, score in self._score_final(table).z.items()}
        return Scores(
            z, found.tests + len(views) * len(self._clients) * self._evidence.ledger.history.next_branch
        )
