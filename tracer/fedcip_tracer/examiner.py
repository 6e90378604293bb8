"""Measures a suspect against every mark and every fingerprint of a federation."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from math import sqrt

import numpy as np
from numpy.typing import NDArray

from fedcip_common.model.layout import Floats, Weights
from fedcip_common.watermark.fingerprints import PATTERN_SD, Fingerprints, Pattern, rms
from fedcip_common.watermark.marks import mark_bits
from fedcip_tracer.adapters import unmerged
from fedcip_tracer.candidates import possible_training_deliveries
from fedcip_tracer.evidence import Evidence
from fedcip_tracer.measurement import Measurement, RegionReading, Scores
from fedcip_tracer.realign.matching import is_repacked
from fedcip_tracer.realign.views import views
from fedcip_tracer.residuals import Mask, residuals
from fedcip_tracer.suspect.loading import Suspect

ROUNDING = 1e-3
"""A file this near the owner's copy, as a share of its RMS, is that copy. A fingerprint is 0.2."""


class Examiner:
    """Safe to share between threads."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        terms, history = evidence.terms, evidence.ledger.history
        self._clients, self._branches = list(history.members), history.next_branch
        self._positions = evidence.marked_positions
        marks = terms.federation.schedule.final_cycle * self._branches
        self._bits = np.stack(
            [mark_bits(evidence.secret.mark_key(name), terms.marks.bits, marks) for name in self._clients]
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
        lacking = list(self._lacking(suspect))
        if not weights:
            return Measurement(suspect.name, suspect.sha256, notes=notes, lacking=lacking)
        final = training = Scores()
        if terms.watermark.fingerprint:
            rows, for_training = self._residuals(weights, evidence.owners_copy)
            final, training = self._score_final(rows), self._score_training(rows[for_training])
        return Measurement(
            suspect.name,
            suspect.sha256,
            self._read_marks(weights),
            len(weights) * self._bits.shape[0] * self._bits.shape[1],
            final,
            training,
            notes,
            terms.watermark.fingerprint and any(map(self._is_owners_copy, weights)),
            lacking,
        )

    def _lacking(self, suspect: Suspect) -> Iterator[str]:
        evidence, terms = self.evidence, self.evidence.terms
        yield from suspect.unread
        if evidence.owners_copy is None or not evidence.copy_is_current:
            yield (
                "The hand-over lacks the last checkpoint, without which a disguise cannot be undone. Ask the "
                "server for a whole one."
            )
        if evidence.ledger.history.restored:
            yield "The server's kit was restored from a copy, so the leak may be newer than its model."
        carriers = [tensor.shape for tensor in terms.layout.carriers]
        if is_repacked(suspect, carriers) or is_repacked(
            suspect, [evidence.initial[adapter.base].shape for adapter in terms.adapters]
        ):
            yield (
                "Its tensors have the sizes of the model's, in a packing or layout that cannot be read. Load "
                "it with the tool that wrote it, and save its plain weights."
            )

    def _is_owners_copy(self, view: Weights) -> bool:
        copy = self.evidence.owners_copy
        return copy is not None and all(
            each.name in view and rms(view[each.name] - copy[each.name]) <= ROUNDING * rms(copy[each.name])
            for each in self.evidence.terms.layout.carriers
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
        patterns = [Pattern(name, None, branch) for name in self._clients for branch in range(self._branches)]
        z = np.abs(self._z(rows, patterns)).reshape(len(self._clients), -1)
        return Scores(dict(zip(self._clients, z.max(1).tolist(), strict=True)), z.size)

    def _score_training(self, rows: Floats) -> Scores:
        """Each delivery singly, and each client's pooled.

        Training pulls against the noise that it was sent, so what it feeds back into everyone's model scores
        below zero, and a delivery itself above. What the owner's copy scores either way is taken off.
        """
        evidence = self.evidence
        both = np.concatenate([rows, self._owners_rows])
        scores: tuple[dict[str, float], ...] = ({}, {})
        tests = 0
        for pool in possible_training_deliveries(evidence.ledger.history, evidence.terms.federation.schedule):
            z, name = self._z(both, pool), pool[0].client
            z = np.vstack([z, z.sum(0) / sqrt(len(pool))])
            tests += len(z) * len(rows)
            own, fed_back = z[:, : len(rows)], np.abs(z[:, len(rows) :]).max(1, initial=0)
            for best, signed in zip(scores, (own, -own), strict=True):
                net = signed.max(1) - fed_back
                best[name] = max(best.get(name, 0.0), float(net.max()))
        return Scores(scores[0], tests, scores[1])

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
        like = self.evidence.owners_copy or self.evidence.initial
        for view in weights:
            upright = {name: -each if np.vdot(each, like[name]) < 0 else each for name, each in view.items()}
            for residual in residuals(upright, self.evidence.initial, owners_copy, self._marked):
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

    def _z(self, rows: Floats, patterns: Sequence[Pattern]) -> Floats:
        """For each pattern and row. An independent pattern exceeds |z| with chance under 2 exp(-z**2 / 2)."""
        z = np.empty((len(patterns), len(rows)), np.float32)
        centred = np.empty(rows.shape[1], np.float32)
        for scores, pattern in zip(z, patterns, strict=True):
            centred[:] = self._fingerprints.coarse(pattern)
            centred -= np.float32(127.5)
            np.matmul(rows, centred, out=scores)
        return z / np.float32(PATTERN_SD)
