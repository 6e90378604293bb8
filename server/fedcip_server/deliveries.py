"""Sends checkpoints to members, each with its recipient's fingerprint, and opens their replies."""

from collections.abc import Iterable

from flwr.app import Message, MessageType

from fedcip_common.ckks.ciphertext import Ciphertext
from fedcip_common.ckks.public import plus
from fedcip_common.config.steering import RoundConfig
from fedcip_common.kit.bookmarks import bookmark_of, sign_bookmark
from fedcip_common.kit.checkpoints import load_checkpoint, save_checkpoint
from fedcip_common.kit.kits import ServerKit
from fedcip_common.ledger.file import LedgerWriter
from fedcip_common.ledger.records import Checkpoint, Delivery, Fault
from fedcip_common.protocol.messages import Confirmation, FinalRequest, Joining, TrainRequest, Upload
from fedcip_common.watermark.fingerprints import Fingerprints, Pattern
from fedcip_server.messaging import Messenger, new_nonce
from fedcip_server.roster import Roster


class Deliveries:
    def __init__(self, kit: ServerKit, ledger: LedgerWriter, messenger: Messenger, roster: Roster) -> None:
        self._kit, self._ledger, self._messenger, self._roster = kit, ledger, messenger, roster
        self._fingerprints = Fingerprints(kit.secrets.fingerprint_key, kit.terms.layout)
        self._loaded: tuple[int, Ciphertext] | None = None
        self._recipients: dict[int, str] = {}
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
        if terms.watermark.fingerprint:
            pattern = Pattern(client, checkpoint.number if training else None, history.branch)
            model = plus(model, self._fingerprints.blocks(pattern, checkpoint.levels))
        request: FinalRequest | TrainRequest = FinalRequest(
            nonce=new_nonce(),
            client=client,
            key_id=terms.key_id,
            digest=model.digest,
            standing=checkpoint.marks.get(client, ()),
            bookmark=self._bookmark,
            amendment=history.amendments[-1] if history.amendments else None,
            config=config,
        )
        if training:
            request = TrainRequest(**dict(request), round=training[0], share=training[1])
        node = self._roster.online[client]
        self._recipients[node] = client
        kind = MessageType.TRAIN if training else MessageType.EVALUATE
        return self._messenger.write(
            node, kind, request, terms.steering(history).round_timeout, model
        ), model.size

    def open(self, reply: Message) -> tuple[str, Joining | Upload | Confirmation | Fault]:
        opened = self._messenger.open(reply)
        name = self._recipients[opened.node]
        return name, opened.answer if opened.client in (None, name) else "forged"

    def load(self, checkpoint: Checkpoint) -> Ciphertext:
        if not self._loaded or self._loaded[0] != checkpoint.number:
            self._loaded = checkpoint.number, load_checkpoint(self._kit.folder, checkpoint)
        return self._loaded[1]

    def save(self, checkpoint: Checkpoint, model: Ciphertext) -> None:
        save_checkpoint(self._kit.folder, checkpoint.number, model)
        self._loaded = checkpoint.number, model

    def unload(self) -> None:
        self._loaded = None
