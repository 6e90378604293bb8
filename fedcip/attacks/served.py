"""Serves an attacked model as a leaker would, with labels alone, and probes it."""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, Self

from fedcip.attacks.attacker import Attacker
from fedcip.probing.inputs import Batch, form_of
from fedcip.probing.journal import Journal
from fedcip.probing.looks import Look, Looks
from fedcip.probing.prober import Prober, surrogate_of
from fedcip.probing.samples import load_samples, samples_in
from fedcip.probing.surrogate import Encode, logits_of
from fedcip.probing.suspects import of_function
from fedcip_common.bound import DEFAULT_BOUND
from fedcip_common.errors import InputError
from fedcip_common.model.layout import Weights
from fedcip_common.schema import Schema
from fedcip_tracer.evidence import Evidence
from fedcip_tracer.patterns import PatternSearch


class Probed(Schema):
    queries: int
    accused: tuple[str, ...]
    leaker_score: float
    """The lowest among the leakers."""
    innocent_score: float | None
    threshold: float


class Served:
    def __init__(
        self, attacker: Attacker, evidence: Evidence, samples: Batch, encode: Encode | None = None
    ) -> None:
        self._attacker, self._evidence, self.samples, self._encode = attacker, evidence, samples, encode
        self._patterns, self._inputs = PatternSearch(evidence), self._prober().surrogate.inputs

    @classmethod
    def of(cls, attacker: Attacker, evidence: Evidence) -> Self | None:
        """With the federation's test data as samples. None if probes cannot be made from that."""
        train, test = attacker.data(attacker.leaker, whole=True)
        with suppress(InputError):
            return cls(
                attacker, evidence, load_samples(samples_in(test if len(test) else train), evidence.terms)
            )
        return None

    def labels(self, weights: Weights) -> Callable[[Any], Any]:
        """A model with one output gives that number."""
        model = self._attacker.loaded(weights).eval()

        def predict(given: Any) -> Any:
            outputs = logits_of(model, self._inputs(given))
            return outputs.argmax(1) if outputs.shape[1] > 1 else outputs

        return predict

    def look(self, suspect: Callable[[Any], Any], queries: int) -> Look:
        with Journal.opened(None, form_of(self.samples), {}) as journal:
            looks = Looks(self._prober(), self._patterns, journal, queries, DEFAULT_BOUND)
            looks.ask(of_function(suspect))
            return looks.best

    def probed(self, weights: Weights, leakers: Collection[str], queries: int) -> Probed | None:
        """None if the attack has left a model that gives no answers."""
        try:
            look = self.look(self.labels(weights), queries)
        except InputError:
            return None
        return Probed(
            queries=look.answers,
            accused=tuple(sorted(look.above())),
            leaker_score=min(look.scores.z[name] for name in leakers),
            innocent_score=max((z for name, z in look.scores.z.items() if name not in leakers), default=None),
            threshold=look.threshold,
        )

    def _prober(self) -> Prober:
        surrogate = surrogate_of(self._attacker.new_model(), self._evidence, self._encode)
        return Prober(surrogate, self.samples, self._evidence.terms.labels, self._attacker.rng)
