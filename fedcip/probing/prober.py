"""Chooses probes and takes their answers in. It never holds a key, so no probe can tell of a pattern."""

from collections.abc import Sequence
from copy import deepcopy

import numpy as np
import torch
from torch import nn

from fedcip.probing.answers import Meanings
from fedcip.probing.estimate import CHUNK, Estimate
from fedcip.probing.inputs import Batch, spaces_of, unpacked
from fedcip.probing.pruning import pruned_like
from fedcip.probing.surrogate import Encode, Surrogate
from fedcip.probing.ties import find_ties
from fedcip_client.models import build_model
from fedcip_common.errors import InputError
from fedcip_common.model.layout import Weights
from fedcip_common.references import resolve
from fedcip_common.watermark.fingerprints import strength_of
from fedcip_common.watermark.stamp import stamped
from fedcip_tracer.evidence import Evidence
from fedcip_tracer.transcripts import Answer, Transcript

CAREFUL, POOL = 256, 3
"""So many first probes are chosen from a pool that is so many times larger."""
FIRST_PLAIN, PLAIN_SHARE = 4, 0.03
"""Some probes are samples as they are, far from any tie. They show what the suspect's labels mean."""
HOPELESS = 4
"""A style loses its turn while its spread is so many times another's."""
TAKING_TURNS = 10_000
"""A suspect that outlasts so many answers has probably been fine-tuned. They then all go to the first style
that is not hopeless, and none to a guess."""
PRUNING_GUESSED = 1024
"""After so many answers, if they have not sufficed."""


def surrogate_of(model: nn.Module, evidence: Evidence, encode: Encode | str | None) -> Surrogate:
    """A member's final copy, but for its fingerprint. `model` is changed."""
    terms, history, copy = evidence.terms, evidence.ledger.history, evidence.owners_copy
    if not (terms.watermark.fingerprint and terms.layout.carriers):
        raise InputError("This federation's copies have no fingerprints, so their answers are all alike.")
    if not history.final:
        raise InputError(
            "Probing finds final copies, and this ledger has none. Ask the server for a newer one."
        )
    if copy is None or not evidence.copy_is_current:
        raise InputError("Probing needs the last checkpoint. Ask the server for a whole hand-over.")
    weights = evidence.initial | copy | stamped(terms.layout, copy)
    state = model.state_dict()
    if odd := [
        name for name, values in copy.items() if name not in state or state[name].shape != values.shape
    ]:
        raise InputError(f"The model built here is not the federation's: its {odd[0]} is missing or differs.")
    model.load_state_dict(
        {name: torch.tensor(weights[name]) for name in weights if name in state}, strict=False
    )
    if isinstance(encode, str):
        encode = resolve("encode", encode)
    elif encode is None and terms.model == "ngram":
        from fedcip_textwm.classifiers.ngram import encode  # Imports scikit-learn.
    levels = zip(terms.layout.carriers, history.final.levels, strict=True)
    return Surrogate(model, {tensor.name: strength_of(level) for tensor, level in levels}, encode)


class Prober:
    """After the first probes, the styles take turns. Each has its own estimate, which no other can spoil.
    The last goes on from that of the first probes. A guess at pruning joins as one more."""

    def __init__(
        self, surrogate: Surrogate, samples: Batch, labels: Sequence[str], rng: np.random.Generator
    ) -> None:
        surrogate.require_fit(samples[:2])
        self.surrogate, self.samples, self.labels, self._rng = surrogate, samples, labels, rng
        first, *later = spaces_of(samples)
        self._first, self._spaces, self._estimates = first, later or [first], dict[int, Estimate]()
        self._styles = len(self._spaces)
        """Those that are no guess."""
        self._answers, self._style = 0, self._styles - 1
        self._early: list[tuple[Batch, Answer]] = []

    def draw(self, count: int) -> Batch:
        estimate = self._estimate()
        space = self._spaces[self._style] if self._answers > CAREFUL else self._first
        plain = min(count // 2, max(FIRST_PLAIN * estimate.is_new, round(PLAIN_SHARE * count)))
        parts = [self.samples[self._rng.integers(len(self.samples), size=plain)]]
        for start in range(plain, count, CHUNK):
            size, width = min(CHUNK, count - start), estimate.width(space.draw(8, self._rng))
            pool = size * (POOL if self._answers + count <= CAREFUL else 1)
            ties = find_ties(estimate.surrogate, space, pool, width, self._rng)[:pool]
            parts.append(estimate.most_telling(ties, size) if pool > size else self._rng.permutation(ties))
        return np.concatenate(parts)

    def take(self, batch: Batch, answers: Sequence[Answer]) -> Weights:
        """The direction in which the suspect lies, going by all answers to probes of this style."""
        estimate = self._estimate()
        estimate.take(batch, answers)
        self._early += [*zip(batch, answers, strict=True)][: max(0, CAREFUL - self._answers)]
        self._answers += len(batch)
        if self._answers > CAREFUL:
            self._style = self._next_style()
        return dict(estimate.direction)

    def _guess_pruning(self) -> None:
        probes, answers = zip(*self._early, strict=True)
        self._early, meanings = [], self._meanings()
        outputs = meanings.outputs()
        answered = np.array([outputs.get(each.label, -1) for each in answers])
        if pruned := pruned_like(self.surrogate, np.array(probes, self.samples.dtype), answered):
            self._style = len(self._spaces)
            self._spaces.append(self._first)
            self._estimates[self._style] = Estimate(pruned, meanings)

    def _next_style(self) -> int:
        """One on which the suspect is far less like its surrogate than on another loses its turn."""
        if self._answers > TAKING_TURNS:
            turns = list(range(self._styles))
        else:
            turns = [(self._style + step + 1) % len(self._spaces) for step in range(len(self._spaces))]
        spreads = {style: each.spread for style, each in self._estimates.items() if style in turns}
        least = min(spreads.values())
        return next(each for each in turns if spreads.get(each, 0) <= HOPELESS * max(1, least))

    def _estimate(self) -> Estimate:
        """That of the style whose turn it is."""
        if self._early and self._answers >= PRUNING_GUESSED:
            self._guess_pruning()
        if self._style not in self._estimates:
            self._estimates[self._style] = Estimate(self.surrogate, self._meanings())
        return self._estimates[self._style]

    def _meanings(self) -> Meanings:
        return next((deepcopy(each.meanings) for each in self._estimates.values()), Meanings(self.labels))


def replayed(model: str, encode: str | None, transcript: Transcript, evidence: Evidence) -> Weights:
    """The direction, from the probes and the answers alone. The arbiter names the code, not the bundle."""
    terms = evidence.terms
    surrogate = surrogate_of(build_model(model, terms.sample_shape, len(terms.labels)), evidence, encode)
    record, done, direction = transcript.record, 0, surrogate.zeros()
    probes = unpacked([transcript.probes], record.form)
    prober = Prober(surrogate, probes, record.labels, np.random.default_rng())
    for count in record.looks:
        look = slice(done, done := done + count)
        direction = prober.take(probes[look], record.answers[look])
    return direction
