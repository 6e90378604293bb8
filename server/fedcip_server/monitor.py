"""Which checkpoint is the best, when training has stopped paying, and when the model has collapsed. No I/O.

A round's members evaluate the checkpoint that they are sent, so the newest one has never been evaluated.
"""

from collections.abc import Mapping
from math import sqrt

from fedcip_common.config.steering import Evaluation
from fedcip_common.kit.progress import describe_figure
from fedcip_common.ledger.history import History

GAIN_LOST = 0.75
FALL = 0.25
"""A collapse loses so much of what training gained, and so much of the metric's own size."""
NOISE = 1.5
"""Over the root of the test samples, it is added to FALL. Each cohort tests on other samples."""
LASTING = 2
"""So many checkpoints in a row must show it, while there are rounds left to recover in."""


class Monitor:
    def __init__(
        self, settings: Evaluation, history: History, newest: tuple[int, Mapping[str, float]] | None = None
    ) -> None:
        """`newest` is a checkpoint's evaluation that the ledger does not have."""
        self._settings, self._history = settings, history
        measured = {**history.measured, **dict([newest] if newest else [])}
        modes, self._newest = settings.monitorable, newest[0] if newest else max(measured, default=0)
        self._name = next((name for name in modes if any(name in each for each in measured.values())), "")
        self._sign = 1 if modes.get(self._name) == "max" else -1
        self._scores = {
            n: self._sign * each[self._name] for n, each in measured.items() if self._name in each
        }

    @property
    def best(self) -> int | None:
        """Of those that are still kept. The first model does not count."""
        kept = [each for each in (self._history.best, self._newest) if each and each in self._scores]
        return max(kept, key=self._scores.__getitem__, default=self._history.best)

    @property
    def is_out_of_patience(self) -> bool:
        best, patience = self._history.best, self._settings.patience
        return bool(best and patience and sum(each > best for each in self._scores) >= patience)

    @property
    def final(self) -> int | None:
        """None if it should be the best, and the metric has never been reported."""
        head, best = self._history.head.number, self._history.best
        if not self._settings.ends_on_best or self._history.done == 1:
            return head
        if best not in self._scores:
            return None
        return head if best == max(self._scores) else best  # It was improving to the last.

    def collapse(self, is_last_chance: bool) -> str | None:
        """What has happened, if the owner should decide."""
        history, scores = self._history, self._scores
        if not (self._settings.pause_on_collapse and scores) or history.best in history.paused_for:
            return None
        first = scores[min(scores)]
        peak = max(first, scores.get(history.best or 0, first))
        size = max(abs(peak), abs(first), self._sign > 0)  # What should rise is usually a share of 1.
        tested = next((each.tested for each in reversed(history.rounds) if each.tested), 1)
        fall = FALL + NOISE / sqrt(tested)
        recent = [*scores.values()][-(1 if is_last_chance else LASTING) :]
        if peak - max(recent) <= max(GAIN_LOST * (peak - first), fall * size):
            return None
        before, now = (
            " ".join(describe_figure(self._name, self._sign * each).split()) for each in (peak, recent[-1])
        )
        return f"The model has collapsed, from {before} to {now}."
