"""From answers to the direction in which the suspect's weights lie from the owner's. No I/O.

To first order, the suspect's margin on a probe differs from the surrogate's by the margin's gradient times
the difference of their weights. Each answer is a noisy reading of that, and the readings are combined as a
Kalman filter would, with its covariance taken from the latest probes alone.

Nothing here sees a pattern or a key. So the direction is independent of every pattern that the suspect was
not made from, and the bound on an innocent's score holds however the probes follow the answers.
"""

from collections.abc import Callable, Sequence

import numpy as np
import scipy.linalg
from scipy.special import logit, softmax

from fedcip.probing.answers import UNLIKELY, Meanings, numbers_in
from fedcip.probing.inputs import Batch
from fedcip.probing.surrogate import Margins, Surrogate, leading
from fedcip_common.model.layout import Floats, Integers
from fedcip_tracer.transcripts import Answer

CHUNK = 1024
"""So many answers are taken in at once, beside as many earlier ones."""
RIDGE = 0.6
"""The variance of a label's own noise, if a margin's is 1."""
GAIN = 0.8
CHECKED, SHARED = 192, 3.0
"""A long step is followed by short ones on so many probes, along axes that so many of them share."""
FARTHEST = 1.0
"""A step is never sized for a larger spread, or it would widen the spread that it is sized for."""
RIVALS = 5
LOGISTIC = 1.7
"""A logistic curve this steep is nearly the normal distribution's."""
SPREADS = np.geomspace(0.02, 20, 70)
"""How far the suspect may lie from the surrogate, in fingerprints."""
DRIFT = 0.3
"""Of the spread's logarithm, from one look to the next."""
OUTLIER = 3.0

Surprises = Callable[[Floats, slice], Floats]
"""From the surrogate's logits on some rows, to how much larger the suspect's margins seem, in spreads."""


class Estimate:
    """Margins are the moved surrogate's, and gradients always those of `start`. A sketch is used again a
    step later, and on a smooth image a small step can switch a whole channel and change a gradient tenfold.
    """

    def __init__(self, start: Surrogate, meanings: Meanings) -> None:
        self._start, self.surrogate, self.meanings = start, start.copy(), meanings
        self._earlier: tuple[Margins, Floats] | None = None
        self.spread, self._length = 1.0, 0.0
        self.direction = start.zeros()

    @property
    def is_new(self) -> bool:
        return self._earlier is None

    def width(self, batch: Batch) -> float:
        """How far the suspect's margins are expected to lie from the surrogate's."""
        length = self._length or float(np.median(_lengths(self._sketches_of_ties(batch[:8]))))
        return self.spread * length + 1e-20

    def most_telling(self, batch: Batch, count: int) -> Batch:
        """Those whose gradients the earlier probes, and each other, leave most open. A pivoted Cholesky."""
        units = _units(self._sketches_of_ties(batch))
        known = _units(self._earlier[1]) if self._earlier else units[:0]
        shared, slack = known @ units.T, RIDGE / 6
        left = units @ units.T - shared.T @ np.linalg.solve(
            known @ known.T + slack * np.eye(len(known)), shared
        )
        chosen: list[int] = []
        for _ in range(min(count, len(batch))):
            chosen.append(best := int(left.diagonal().argmax()))
            left -= np.outer(left[best], left[best]) / (left[best, best] + slack)
            left[best, best] = -1
        return batch[chosen]

    def take(self, batch: Batch, answers: Sequence[Answer]) -> None:
        for rows in np.array_split(range(len(batch)), -(-len(batch) // CHUNK)):
            self._take(batch[rows], [answers[row] for row in rows])

    def _sketches_of_ties(self, batch: Batch) -> Floats:
        return self._start.sketches(Margins.between_best(batch, self.surrogate.all_logits(batch)))

    def _take(self, batch: Batch, answers: Sequence[Answer]) -> None:
        logits, width = self.surrogate.all_logits(batch), self.width(batch)
        self._length = width / self.spread
        gaps = numbers_in(answers) if self.surrogate.has_one_output else None
        if gaps is not None:
            pairs = np.tile([1, 0], (len(batch), 1))
        else:
            for answer, row in zip(answers, logits, strict=True):
                self.meanings.observe(answer, row, width)
            outputs = self.meanings.outputs()
            pairs = np.array(
                [[outputs.get(name or "", -1) for name in (a.label, a.runner_up)] for a in answers]
            )
            gaps = np.array([each.gap for each in answers], float)
        is_read = (pairs[:, 0] >= 0) & np.isfinite(logits).all(1)
        if (is_scored := is_read & (pairs[:, 1] >= 0)).sum() > max(2, len(batch) / 2):
            self._take_scores(batch[is_scored], logits[is_scored], pairs[is_scored], gaps[is_scored])
        elif is_read.any():
            self._take_labels(batch[is_read], logits[is_read], pairs[is_read, 0])

    def _take_scores(self, batch: Batch, logits: Floats, pairs: Integers, gaps: Batch) -> None:
        turned = np.where(pairs[:, 0] > pairs[:, 1], 1, -1)  # So that the gaps have either sign.
        margins = _padded(batch, pairs, np.stack([turned, -turned], 1))
        sketches, theirs = self._start.sketches(margins), _like(turned * gaps, margins.values(logits))
        lengths = _lengths(sketches)
        typical = 1.48 * np.median(np.abs(theirs - margins.values(logits)) / lengths)
        self.spread, self._length = float(typical.clip(SPREADS[0], SPREADS[-1])), float(np.median(lengths))

        def surprises(logits: Floats, rows: slice) -> Floats:
            misses = (theirs[rows] - margins.part(rows).values(logits)) / lengths[rows]
            return np.asarray((misses / self.spread).clip(-OUTLIER, OUTLIER))

        self._step(margins, sketches, logits, surprises)

    def _take_labels(self, batch: Batch, logits: Floats, answered: Integers) -> None:
        """Each margin is the answer's lead over its rivals, weighted by their chances."""
        rest = logits.copy()
        rest[np.arange(len(batch)), answered] = -np.inf
        outputs = np.column_stack([answered, leading(rest, min(RIVALS, logits.shape[1] - 1))])
        scaled = LOGISTIC * np.take_along_axis(logits, outputs, 1).astype(np.float64) / self._length

        likelihoods = np.log(softmax(scaled / SPREADS[:, None, None], 2)[:, :, 0] + UNLIKELY / 4).sum(1)
        self.spread = float(
            SPREADS[(likelihoods - (np.log(SPREADS / self.spread) / DRIFT) ** 2 / 2).argmax()]
        )

        def surprises(logits: Floats, rows: slice) -> Floats:
            leads = np.take_along_axis(logits, outputs[rows], 1).astype(np.float64)
            chance = softmax(LOGISTIC * leads / (self._length * self.spread), 1)[:, 0]
            return np.asarray(4 / LOGISTIC * (1 - chance) * chance / (chance + UNLIKELY / 4))

        rivals = softmax(scaled[:, 1:] / self.spread, 1)
        margins = _padded(batch, outputs, np.column_stack([np.ones(len(batch)), -rivals]))
        sketches = self._start.sketches(margins)
        self._step(margins, sketches, logits, surprises)
        self._length = float(np.median(_lengths(sketches) / np.sqrt(np.square(margins.factors).sum(1) / 2)))

    def _step(self, margins: Margins, sketches: Floats, logits: Floats, surprises: Surprises) -> None:
        """Earlier probes hold no surprise any more, and keep the step from undoing what they have shown."""
        count, targets = len(sketches), surprises(logits, slice(None))
        if self._earlier:
            margins = Margins(*map(np.concatenate, zip(margins, self._earlier[0], strict=True)))
            sketches = np.concatenate([sketches, self._earlier[1]])
        self._earlier = margins.part(slice(CHUNK)), sketches[:CHUNK]
        units, lengths = _units(sketches), np.maximum(_lengths(sketches), self._length / 100)
        gram, targets = (units @ units.T).astype(np.float64), np.pad(targets, (0, len(units) - count))
        weights = scipy.linalg.solve(gram + RIDGE * np.eye(len(gram)), targets, assume_a="pos")
        self._move(margins, weights / lengths)
        if count >= CHECKED:
            # Sketches err, most along what many gradients share. Left alone, that adds up from step to step.
            rows = slice(0, count, count // CHECKED)
            shares, axes = np.linalg.eigh(gram[rows, rows])
            shares, axes, checked = shares[shares > SHARED], axes[:, shares > SHARED], margins.part(rows)
            for _ in range(count // CHECKED // 2 + 1):
                left = surprises(self.surrogate.all_logits(checked.batch), rows)
                self._move(checked, axes @ (left @ axes / shares) / lengths[rows])

    def _move(self, margins: Margins, weights: Floats) -> None:
        step = self._start.gradient(margins._replace(factors=margins.factors * weights[:, None]))
        self.surrogate.move(step, GAIN * min(self.spread, FARTHEST))
        for name, each in step.items():
            self.direction[name] = self.direction[name] + each.cpu().contiguous().numpy()


def _padded(batch: Batch, outputs: Integers, factors: Floats) -> Margins:
    spare = (0, 0), (0, 1 + RIVALS - outputs.shape[1])
    return Margins(batch, np.pad(outputs, spare), np.pad(factors.astype(np.float32), spare))


def _lengths(sketches: Floats) -> Floats:
    return np.asarray(np.linalg.norm(sketches, axis=1) + 1e-20)


def _units(sketches: Floats) -> Floats:
    return sketches / _lengths(sketches)[:, None]


def _like(theirs: Floats, ours: Floats) -> Floats:
    """On our scale. The suspect may have another temperature or unit, or give a probability."""
    forms = [theirs, *([logit(theirs)] if 0 < theirs.min() <= theirs.max() < 1 else [])]
    fits = []
    for form in forms:
        slope, offset = np.linalg.lstsq(np.stack([ours, np.ones_like(ours)], 1), form, rcond=None)[0]
        fits.append((form - offset) / slope if abs(slope) > 1e-12 else ours)
    return min(fits, key=lambda fit: float(np.abs(fit - ours).mean()))
