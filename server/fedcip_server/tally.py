"""What a cohort's replies add up to: the encrypted sum, who was left out, and the reported figures."""

import time
from collections.abc import Iterable
from statistics import median_low

from flwr.app import RecordDict

from fedcip_common import wire
from fedcip_common.checkpoints import checkpoint_digest
from fedcip_common.ciphertext import Ciphertext
from fedcip_common.ckks_public import Sum
from fedcip_common.fingerprints import levels_fit
from fedcip_common.history import History
from fedcip_common.progress import Metrics
from fedcip_common.protocol import Answer, Evaluation, Upload
from fedcip_common.records import Checkpoint, Fault
from fedcip_common.terms import Terms


class Tally:
    """The figures of one round, or of the delivery of the final copies."""

    def __init__(self, cohort: Iterable[str], missing: dict[str, Fault]) -> None:
        self.cohort = tuple(cohort)
        self.faults: dict[str, Fault] = {name: missing.get(name, "timeout") for name in self.cohort}
        """Everyone is at fault until a good reply has been counted."""
        self.bytes_down = self.bytes_up = 0
        self._evaluations: list[Evaluation] = []
        self._start = time.monotonic()

    def count(self, client: str, evaluation: Evaluation) -> None:
        del self.faults[client]
        self._evaluations.append(evaluation)

    def blame(self, client: str, answer: Fault | Answer) -> None:
        """An answer here is one of the wrong kind."""
        self.faults[client] = answer if isinstance(answer, str) else "malformed"

    @property
    def off_grid(self) -> tuple[str, ...]:
        return tuple(name for name, fault in self.faults.items() if fault == "off-grid")

    def metrics(self, round_number: int | None, cycle: int, applied: bool) -> Metrics:
        return Metrics(
            round=round_number,
            cycle=cycle,
            cohort=self.cohort,
            faults=self.faults,
            applied=applied,
            accuracy=_mean((each.accuracy, each.tested) for each in self._evaluations),
            wmdacc=_mean((each.wmdacc, 1) for each in self._evaluations),
            bytes_down=self.bytes_down,
            bytes_up=self.bytes_up,
            seconds=round(time.monotonic() - self._start, 3),
        )


def _mean(weighted: Iterable[tuple[float | None, int]]) -> float | None:
    known = [(value, weight) for value, weight in weighted if value is not None and weight]
    return (
        sum(value * weight for value, weight in known) / sum(weight for _, weight in known) if known else None
    )


class RoundSum:
    """The next checkpoint in the making."""

    def __init__(self, terms: Terms, history: History, model: Ciphertext) -> None:
        self._terms, self._history, self._sum = terms, history, Sum(model)
        self.uploads: dict[str, Upload] = {}
        self.size = 0
        """Of those uploads, in bytes."""

    def add(self, client: str, upload: Upload, content: RecordDict) -> Fault | None:
        """Add an upload, or leave all of it out and say why."""
        if upload.key_id != self._terms.key_id:
            return "wrong-key"
        if upload.digest in self._history.upload_digests or upload.digest in self.digests.values():
            return "replayed"
        if not levels_fit(self._terms.layout, upload.levels):
            return "malformed"
        try:
            ciphertext = wire.ciphertext_of(content, upload.digest)
            self._sum.add(ciphertext)
        except ValueError:
            return "corrupt"
        self.uploads[client] = upload
        self.size += ciphertext.size
        return None

    @property
    def digests(self) -> dict[str, bytes]:
        return {client: upload.digest for client, upload in self.uploads.items()}

    def result(self, mark_cycle: int) -> tuple[Checkpoint, Ciphertext]:
        """Only a summed upload changes which marks stand in its writer's region."""
        parent, model = self._history.head, self._sum.result()
        written = {
            client: tuple(sorted({mark_cycle} | set(upload.lingering) & set(parent.marks.get(client, ()))))
            for client, upload in self.uploads.items()
        }
        levels = zip(*(upload.levels for upload in self.uploads.values()), strict=True)
        checkpoint = Checkpoint(
            number=parent.number + 1,
            parent=parent.number,
            digest=checkpoint_digest(model),
            marks=parent.marks | written,
            levels=tuple(map(median_low, levels)),
        )
        return checkpoint, model
