"""Sends checkpoints to members, each with its recipient's fingerprint, and opens their replies."""

from collections.abc import Iterable
from contextlib import suppress

from flwr.app import Message, MessageType

from fedcip_common.ckks.ciphertext import Ciphertext
from fedcip_common.ckks.public import plus
from fedcip_common.config.steering import RoundConfig
from fedcip_common.kit.bookmarks import bookmark_of, sign_bookmark
from fedcip_common.kit.checkpoints import load_checkpoint
from fedcip_common.kit.kits import ServerKit
from fedcip_common.ledger.file import LedgerWriter
from fedcip_common.ledger.records import Checkpoint, Delivery, Fault
from fedcip_common.model.layout import Integers
from fedcip_common.protocol.messages import Confirmation, FinalRequest, Joining, TrainRequest, Upload
from fedcip_common.protocol.parcels import Parcels, read_parcel, write_parcel
from fedcip_common.watermark.fingerprints import Fingerprints, Pattern
from fedcip_server.messaging import Messenger, new_nonce
from fedcip_server.roster import Roster


class Deliveries:
    def __init__(self, kit: ServerKit, ledger: LedgerWriter, messenger: Messenger, roster: Roster) -> None:
        self._kit, self._ledger, self._messenger, self._roster = kit, ledger, messenger, roster
        self._fingerprints = Fingerprints(kit.secrets.fingerprint_key, kit.terms.layout)
        self._loaded: tuple[int, Ciphertext] | None = None
        self._recipients: dict[int, tuple[str, bytes]] = {}
        """With the nonce of each one's request."""
        self.parcels = Parcels.of(kit.folder)
        self._bookmark = ""

    def record(self, clients: Iterable[str], checkpoint: Checkpoint, number: int | None) -> None:
        """`number` is the round, and None for final copies."""
        self.load(checkpoint)  # If it cannot be read, nothing is recorded.
        branch = self._ledger.history.branch
        self._ledger.append(
            [
                Delivery(client=name, checkpoint=checkpoint.number, round=number, branch=branch)
                for name in clients
            ]
        )
        bookmark = bookmark_of(self._ledger.ledger, self._kit.terms)
        self._bookmark = sign_bookmark(self._kit.secrets.signing_key, bookmark)

    def write(
        self, client: str, checkpoint: Checkpoint, config: RoundConfig, training: tuple[int, float] | None
    ) -> tuple[Message, int]:
        """With its size. `training` is the round and the client's share, and None for a final copy."""
        model, terms, history = self.load(checkpoint), self._kit.terms, self._ledger.history
        additions: Iterable[tuple[int, Integers]] = ()
        if terms.watermark.fingerprint:
            pattern = Pattern(client, checkpoint.number if training else None, history.branch)
            additions = self._fingerprints.blocks(pattern, checkpoint.levels)
        label = write_parcel(self.parcels.delivery(nonce := new_nonce()), plus(model, additions))
        request: FinalRequest | TrainRequest = FinalRequest(
            nonce=nonce,
            client=client,
            key_id=terms.key_id,
            digest=label.digest,
            size=label.size,
            standing=checkpoint.marks.get(client, ()),
            bookmark=self._bookmark,
            amendment=history.amendments[-1] if history.amendments else None,
            config=config,
        )
        if training:
            request = TrainRequest(**dict(request), round=training[0], share=training[1])
        node = self._roster.online[client]
        self._recipients[node] = client, nonce
        kind = MessageType.TRAIN if training else MessageType.EVALUATE
        return self._messenger.write(node, kind, request, terms.steering(history).round_timeout), label.size

    def open(self, reply: Message) -> tuple[str, Joining | Upload | Confirmation | Fault, Ciphertext | None]:
        """Who was asked, its answer, and an upload's ciphertext if that has come whole."""
        opened, ciphertext = self._messenger.open(reply), None
        name, nonce = self._recipients[opened.node]
        if isinstance(opened.answer, Upload):
            with suppress(ValueError):
                ciphertext = read_parcel(self.parcels.upload(nonce), opened.answer.digest)
        self.parcels.discard(nonce)
        return name, opened.answer if opened.client in (None, name) else "forged", ciphertext

    def load(self, checkpoint: Checkpoint) -> Ciphertext:
        if not self._loaded or self._loaded[0] != checkpoint.number:
            self._loaded = checkpoint.number, load_checkpoint(self._kit.folder, checkpoint)
        return self._loaded[1]

    def keep(self, checkpoint: Checkpoint, model: Ciphertext) -> None:
        self._loaded = checkpoint.number, model
