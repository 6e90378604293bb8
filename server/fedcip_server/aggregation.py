"""The encrypted sum of a round's uploads."""

import os
from collections.abc import Iterator
from math import inf
from statistics import median_low

from fedcip_common.ckks.ciphertext import Ciphertext
from fedcip_common.ckks.public import check_upload, summed
from fedcip_common.kit.checkpoints import checkpoint_digest, save_checkpoint
from fedcip_common.kit.kits import ServerKit
from fedcip_common.ledger.history import History
from fedcip_common.ledger.records import Checkpoint, Fault
from fedcip_common.protocol.messages import Upload
from fedcip_common.protocol.parcels import Parcels, read_parcel, write_parcel
from fedcip_common.watermark.fingerprints import levels_fit

STEEPEST_FALL = 1
"""In levels a round, so that members who outnumber the rest of one cohort cannot vote a fingerprint away."""
MOST_WAITING = 16
"""So many uploads wait on the disk before they are summed."""


class RoundSum:
    """The next checkpoint in the making."""

    def __init__(self, kit: ServerKit, history: History, model: Ciphertext) -> None:
        self._folder, self._terms, self._history = kit.folder, kit.terms, history
        self._waiting = [model]
        self.uploads: dict[str, Upload] = {}
        self.size = 0
        """Of those uploads, in bytes."""

    def add(self, client: str, upload: Upload, ciphertext: Ciphertext | None) -> Fault | None:
        """Add an upload, or leave all of it out and say why."""
        if upload.key_id != self._terms.key_id:
            return "wrong-key"
        if upload.digest in self._history.upload_digests or upload.digest in self.digests.values():
            return "replayed"
        if not levels_fit(self._terms.layout, upload.levels):
            return "malformed"
        if ciphertext is None:
            return "corrupt"
        try:
            check_upload(ciphertext, len(self._terms.layout.blocks))
        except ValueError:
            return "corrupt"
        self._waiting.append(ciphertext)
        if len(self._waiting) > MOST_WAITING:
            path = Parcels.of(self._folder).folder / "sum"
            self._waiting = [read_parcel(path, write_parcel(path, self._blocks()).digest)]
            path.unlink()
        self.uploads[client] = upload
        self.size += ciphertext.size
        return None

    @property
    def digests(self) -> dict[str, bytes]:
        return {client: upload.digest for client, upload in self.uploads.items()}

    def _blocks(self) -> Iterator[bytes]:
        return summed(self._waiting, len(os.sched_getaffinity(0)))

    def save(self, mark: int) -> tuple[Checkpoint, Ciphertext]:
        """Only a summed upload changes which marks stand in its writer's region."""
        parent = self._history.head
        model = save_checkpoint(self._folder, parent.number + 1, self._blocks())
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
