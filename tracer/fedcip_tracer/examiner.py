"""Measures a suspect against every mark and every fingerprint of a federation."""

from collections.abc import Sequence
from functools import cached_property
from math import sqrt

import numpy as np
from numpy.typing import NDArray

from fedcip_common.fingerprints import PATTERN_SD, Fingerprints
from fedcip_common.layout import Floats, Weights
from fedcip_common.marks import mark_bits
from fedcip_tracer.adapters import unmerged
from fedcip_tracer.candidates import possible_training_deliveries
from fedcip_tracer.evidence import Evidence
from fedcip_tracer.measurement import Measurement, RegionReading, Scores
from fedcip_tracer.realign import views
from fedcip_tracer.residuals import Mask, residuals
from fedcip_tracer.suspect import Suspect


class Examiner:
    """Safe to share between threads."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        terms, members = evidence.terms, evidence.ledger.history.members
        self._clients = list(members)
        self._positions = evidence.marked_positions
        cycles = terms.federation.schedule.final_cycle
        self._bits = np.stack(
            [mark_bits(evidence.secret.mark_key(name), terms.marks.bits, cycles) for name in members]
        )
        self._fingerprints = Fingerprints(evidence.secret.fingerprint_key, terms.layout)

    def examine(self, suspect: Suspect) -> Measurement:
        evidence, terms = self.evidence, self.evidence.terms
        seen = views(
            suspect, terms.layout, terms.symmetries, evidence.owners_copy, self._positions.reshape(-1)
        )
        weights, notes = [view.weights for view in seen.views], seen.notes
        if found := unmerged(suspect, terms.adapters, evidence.initial, evidence.owners_copy, self._marked):
            weights.append(found)
            notes = [f"{len(found) // 2} of {len(terms.adapters)} adapters had been merged into their bases."]
        if not weights:
            return Measurement(suspect.name, suspect.sha256, notes=notes)
        final = training = Scores()
        if terms.watermark.fingerprint:
            rows, for_training = self._residuals(weights, evidence.owners_copy)
            final, training = self._score_final(rows), self._score_training(rows[for_training])
        mark_tests = len(weights) * self._bits.shape[0] * self._bits.shape[1]
        return Measurement(
            suspect.name, suspect.sha256, self._read_marks(weights), mark_tests, final, training, notes
        )

    def _read_marks(self, weights: list[Weights]) -> dict[str, RegionReading]:
        """For each region, the reading of whichever view matches a mark best."""
        signs = np.sign([self.evidence.terms.layout.gather(each, self._positions) for each in weights])
        read = np.count_nonzero(signs, axis=2)
        surplus = np.einsum("vrb,rcb->vrc", signs.astype(np.int32), self._bits)
        best = (surplus.max(2) / np.sqrt(np.maximum(read, 1))).argmax(0)
        return {
            name: RegionReading(int(read[view, row]), ((surplus[view, row] + read[view, row]) // 2).tolist())
            for row, (name, view) in enumerate(zip(self._clients, best, strict=True))
        }

    def _score_final(self, rows: Floats) -> Scores:
        """Every member is tested, whatever the ledger says: it may have been handed over before the end."""
        z = np.abs(self._z(rows, [(name, None) for name in self._clients]))
        return Scores(dict(zip(self._clients, z.max(1).tolist(), strict=True)), z.size)

    def _score_training(self, rows: Floats) -> Scores:
        """Each delivery singly, and each client's pooled. What the owner's copy scores too, training has fed
        back into everyone's model, so that much is taken off."""
        evidence = self.evidence
        deliveries = possible_training_deliveries(evidence.ledger.history, evidence.terms.federation.schedule)
        both = np.concatenate([rows, self._owners_rows])
        z = self._z(both, [(name, number) for name, numbers in deliveries.items() for number in numbers])
        scores, done = {}, 0
        for name, numbers in deliveries.items():
            own = z[done : (done := done + len(numbers))]
            own = np.abs(np.vstack([own, own.sum(0) / sqrt(len(numbers))]))
            fed_back = own[:, len(rows) :].max(1, initial=0)
            scores[name] = max(0.0, float((own[:, : len(rows)].max(1) - fed_back).max()))
        return Scores(scores, (done + len(deliveries)) * len(rows))

    @cached_property
    def _owners_rows(self) -> Floats:
        copy, carriers = self.evidence.owners_copy, self.evidence.terms.layout.carriers
        if copy is None:
            return np.empty((0, self._fingerprints.size), np.float32)
        return self._residuals([{tensor.name: copy[tensor.name] for tensor in carriers}], None)[0]

    def _residuals(
        self, weights: list[Weights], owners_copy: Weights | None
    ) -> tuple[Floats, NDArray[np.bool_]]:
        """Rows of length 1 or 0 under the pattern, and which of them may be used for training deliveries."""
        rows, for_training = [], []
        for view in weights:
            for residual in residuals(view, self.evidence.initial, owners_copy, self._marked):
                row = self._fingerprints.gather(residual.values)
                length = np.linalg.norm(row.astype(np.float64))
                rows.append(row / np.float32(length) if 1e-30 < length < 1e30 else np.zeros_like(row))
                for_training.append(not residual.subtracts_owners_copy)
        return np.stack(rows), np.array(for_training)

    @cached_property
    def _marked(self) -> dict[str, Mask]:
        masks = {}
        for tensor, _, indices in self.evidence.terms.layout.locate(self._positions.reshape(-1)):
            masks[tensor.name] = np.zeros(tensor.shape, bool)
            masks[tensor.name].flat[indices] = True
        return masks

    def _z(self, rows: Floats, patterns: Sequence[tuple[str, int | None]]) -> Floats:
        """For each pattern and row. An independent pattern exceeds |z| with chance under 2 exp(-z**2 / 2)."""
        z = np.empty((len(patterns), len(rows)), np.float32)
        centred = np.empty(rows.shape[1], np.float32)
        for scores, pattern in zip(z, patterns, strict=True):
            centred[:] = self._fingerprints.coarse(*pattern)
            centred -= np.float32(127.5)
            np.matmul(rows, centred, out=scores)
        return z / np.float32(PATTERN_SD)
