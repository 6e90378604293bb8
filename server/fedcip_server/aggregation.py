"""The encrypted sum of a round's uploads."""

from math import inf
from statistics import median_low

from flwr.app import RecordDict

from fedcip_common.ckks.ciphertext import Ciphertext
from fedcip_common.ckks.public import Sum
from fedcip_common.kit.checkpoints import checkpoint_digest
from fedcip_common.kit.terms import Terms
from fedcip_common.ledger.history import History
from fedcip_common.ledger.records import Checkpoint, Fault
from fedcip_common.protocol import wire
from fedcip_common.protocol.messages import Upload
from fedcip_common.watermark.fingerprints import levels_fit

STEEPEST_FALL = 1
"""In levels a round, so that members who outnumber the rest of one cohort cannot vote a fingerprint away."""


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

    def result(self, mark: int) -> tuple[Checkpoint, Ciphertext]:
        """Only a summed upload changes which marks stand in its writer's region."""
        parent, model = self._history.head, self._sum.result()
        written = {
            client: tuple(sorted({mark} | set(upload.lingering) & set(parent.marks.get(client, ()))))
            for client, upload in self.uploads.items()
        }
        votes = zip(parent.levels, *(upload.levels for upload in self.uploads.values()), strict=True)
        fall = STEEPEST_FALL if parent.number or self._terms.after else inf  # Nothing was learnt before.
        checkpoint = Checkpoint(
            number=parent.number + 1,
            parent=parent.number,
            digest=checkpoint_digest(model),
            marks=parent.marks | written,
            levels=tuple(int(max(median_low(each), before - fall)) for before, *each in votes),
        )
        return checkpoint, model
