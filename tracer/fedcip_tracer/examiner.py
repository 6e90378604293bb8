"""Measures a suspect against every mark and every fingerprint of a federation."""

from collections.abc import Iterator

import numpy as np

from fedcip_common.model.layout import Weights
from fedcip_common.watermark.fingerprints import rms
from fedcip_common.watermark.marks import mark_bits
from fedcip_tracer.adapters import Unmerger
from fedcip_tracer.deliveries import Group
from fedcip_tracer.evidence import Evidence
from fedcip_tracer.measurement import Measurement, RegionReading, Scores
from fedcip_tracer.patterns import PatternSearch
from fedcip_tracer.realign.matching import is_repacked
from fedcip_tracer.realign.views import views
from fedcip_tracer.suspect.loading import Suspect

ROUNDING = 0.1
"""A file this near the owner's copy, as a share of a fingerprint, is that copy."""


class Examiner:
    """Safe to share between threads."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        terms, history = evidence.terms, evidence.ledger.history
        self._clients, branches = list(history.members), history.next_branch
        self._positions = evidence.marked_positions
        self._marks = marks = evidence.schedule.marks(branches)
        self._bits = np.stack(
            [mark_bits(evidence.secret.mark_key(name), terms.marks.bits, marks) for name in self._clients]
        )
        self.patterns = PatternSearch(evidence)
        self._carriers = self.patterns.carriers
        self._unmerger = None
        if terms.adapters and evidence.owners_copy:
            self._unmerger = Unmerger(terms, evidence.initial, evidence.owners_copy, self._positions.ravel())

    def examine(self, suspect: Suspect) -> Measurement:
        evidence, terms = self.evidence, self.evidence.terms
        hidden = self._positions.reshape(-1)
        noise = {name: each.noise for name, each in self._carriers.items()}
        reference = evidence.owners_copy and evidence.initial | evidence.owners_copy  # With what is frozen.
        seen = views(suspect, terms.layout, terms.symmetries, reference, hidden, noise)
        weights, notes = [view.weights for view in seen.views], seen.notes
        groups: list[Group] = [(weights.copy(), dict)]
        found, seen_alike = self._unmerger.of_suspect(suspect) if self._unmerger else ({}, dict)
        if found:
            weights.append(found)
            groups.append(([found], seen_alike))
            notes = [f"{len(found) // 2} of {len(terms.adapters)} adapters had been merged into their bases."]
        lacking = list(self._lacking(suspect))
        if not weights:
            return Measurement(suspect.name, suspect.sha256, notes=notes, lacking=lacking)
        final = training = Scores()
        if terms.watermark.fingerprint:
            final, training = self.patterns.search(groups)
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
        if not (terms.marks.bits or (terms.watermark.fingerprint and self._carriers)):
            yield "The federation's model has neither marks nor fingerprints, so no copy of it can be traced."
        yield from suspect.unread
        if evidence.owners_copy is None or not evidence.copy_is_current:
            yield (
                "The hand-over lacks the last checkpoint, without which a disguise cannot be undone. Ask the "
                "server for a whole one."
            )
        if evidence.ledger.history.restored:
            yield "The server's kit was restored from a copy, so the leak may be newer than its model."
        carriers = [tensor.shape for tensor in terms.layout.main_carriers]
        if is_repacked(suspect, carriers) or is_repacked(
            suspect, [evidence.initial[adapter.base].shape for adapter in terms.adapters]
        ):
            yield (
                "Its tensors have the sizes of the model's, in a packing or layout that cannot be read. Load "
                "it with the tool that wrote it, and save its plain weights."
            )

    def _is_owners_copy(self, view: Weights) -> bool:
        return all(
            name in view
            and each.owners_copy is not None
            and rms(view[name] - each.owners_copy) <= ROUNDING * each.strength
            for name, each in self._carriers.items()
        )

    def _read_marks(self, weights: list[Weights]) -> dict[str, RegionReading]:
        """For each region, the reading of whichever view matches a mark best."""
        signs = np.sign([self.evidence.terms.layout.gather(each, self._positions) for each in weights])
        read = np.count_nonzero(signs, axis=2)
        surplus = np.einsum("vrb,rcb->vrc", signs.astype(np.int32), self._bits)
        best = (surplus.max(2) / np.sqrt(np.maximum(read, 1))).argmax(0)
        matches = (surplus + read[..., None]) // 2
        return {
            name: RegionReading(
                int(read[view, row]), dict(zip(self._marks, matches[view, row].tolist(), strict=True))
            )
            for row, (name, view) in enumerate(zip(self._clients, best, strict=True))
        }
