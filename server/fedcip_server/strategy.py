"""The server's side of a federation, round by round.

Its rules:

1. It only adds ciphertexts, and has no key that opens one.
2. A delivery is in the ledger before it is sent.
3. A checkpoint is on disk and in the ledger before anyone is sent it, so no two sums share a parent.
4. A sum is never applied if it has fewer than three uploads, or if one of them outweighs all the others.
5. After a report of garbage nothing is sent until the owner decides, or clients would be a decryption oracle.
6. Once a final copy may exist nobody trains again, so its fingerprint stays independent of every other model.
7. A kit that was restored from a copy sends nothing until the owner decides.
"""

import logging
from collections.abc import Iterable, Iterator

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedcip_common.ckks.ciphertext import Ciphertext
from fedcip_common.ckks.public import plus
from fedcip_common.config.schedule import MIN_UPLOADS, hides_each, shares
from fedcip_common.kit.bookmarks import bookmark_of, sign_bookmark
from fedcip_common.kit.checkpoints import load_checkpoint, prune_checkpoints, save_checkpoint
from fedcip_common.kit.kits import ServerKit
from fedcip_common.kit.progress import Metrics, append_metrics, describe_faults
from fedcip_common.ledger import records
from fedcip_common.ledger.file import LedgerWriter
from fedcip_common.protocol.messages import Confirmation, FinalRequest, Joining, TrainRequest, Upload
from fedcip_common.watermark.fingerprints import Fingerprints, Pattern
from fedcip_server.aggregation import RoundSum
from fedcip_server.coordinator import Coordinator
from fedcip_server.messaging import Messenger, Polling, new_nonce
from fedcip_server.metrics import MetricsCollector
from fedcip_server.roster import Roster

logger = logging.getLogger(__name__)


class EncryptedFedAvg(Strategy):
    """FedAvg on ciphertext. Its model, settings and progress come from the kit, so it resumes by itself."""

    def __init__(self, kit: ServerKit, polling: Polling) -> None:
        self._kit = kit
        self._settings, self._schedule = kit.terms.federation, kit.terms.federation.schedule
        self._ledger = LedgerWriter(kit.folder, kit.secrets.signing_key, kit.read_ledger(kit.folder))
        self._history = self._ledger.history
        self._messenger = Messenger(self._history, kit.secrets.signing_key, polling)
        self._roster = Roster(self._ledger, self._messenger, polling, self._settings.join_timeout)
        self._coordinator = Coordinator(kit, self._ledger, self._roster)
        self._fingerprints = Fingerprints(kit.secrets.fingerprint_key, kit.terms.layout)
        self._loaded: tuple[int, Ciphertext] | None = None
        self._collector = MetricsCollector((), {})
        self._recipients: dict[int, str] = {}
        self._shares: dict[str, float] = {}
        self._left_out: dict[str, records.Fault] = {}
        """Of a round that is being held again."""
        self._bookmark = ""

    def summary(self) -> None:
        done, members = len(self._history.rounds), len(self._history.active)
        logger.info(f"{members} members, {done} of {self._schedule.rounds} rounds done.")

    def start(self, grid: Grid, *unused: object, **also_unused: object) -> Result:
        """Run from wherever the ledger ends. Flower's own `start` holds all replies and cannot resume."""
        self.summary()
        result, coordinator = Result(), self._coordinator
        while number := coordinator.next_round(grid):
            messages = self.configure_train(number, ArrayRecord(), ConfigRecord(), grid)
            replies = self._messenger.exchange(grid, messages, coordinator.keep_watch)
            if metrics := self.aggregate_train(number, replies)[1]:
                result.train_metrics_clientapp[number] = metrics
        last = len(self._history.rounds)
        if not self._history.closing or coordinator.owed_final_copies():
            coordinator.await_everyone(grid, coordinator.owed_final_copies)
            messages = self.configure_evaluate(last, ArrayRecord(), ConfigRecord(), grid)
            metrics = self.aggregate_evaluate(last, self._messenger.exchange(grid, messages))
            result.evaluate_metrics_clientapp[last] = metrics
        coordinator.report_finished(self._collector.faults)
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterator[Message]:
        """Record this round's deliveries. Each message is made only when it can be sent."""
        cohort = self._coordinator.cohort(self._schedule.cycle_of(server_round))
        missing = self._roster.missing(cohort) | self._left_out
        present = [name for name in cohort if name not in missing]
        if len(present) < MIN_UPLOADS:
            self._collector = MetricsCollector(missing, missing)
            return iter(())
        self._collector = MetricsCollector(cohort, missing)
        checkpoint = self._history.head
        self._load(checkpoint)  # If it cannot be read, no delivery is recorded.
        self._shares = share = shares({name: self._history.joined[name].samples for name in present})
        self._record_deliveries(present, checkpoint, server_round)

        def deliveries() -> Iterator[Message]:
            yield from (self._deliver(name, checkpoint, (server_round, share[name])) for name in present)
            self._loaded = None  # The sum has its own copy, and the uploads need the room.

        return deliveries()

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[None, MetricRecord | None]:
        """Sum the uploads one at a time, and make the result the next checkpoint.

        If dropouts have left one upload heavier than all the others, the sum is discarded and nothing is
        recorded. The round is then held again among those who answered, with their shares worked out anew.
        """
        collector, parent = self._collector, self._history.head
        total = RoundSum(self._kit.terms, self._history, self._load(parent))
        for reply in replies:
            name, answer = self._open(reply)
            if not isinstance(answer, Upload):
                collector.blame(name, answer)
            elif fault := total.add(name, answer, reply.content):
                collector.blame(name, fault)
            else:
                collector.count(name, answer.evaluation)
            del reply
        collector.bytes_up = total.size
        self._coordinator.halt_if_reported(parent, collector.reported_garbage)

        checkpoint, self._left_out = None, {}
        if len(total.uploads) >= MIN_UPLOADS:
            if not hides_each([self._shares[name] for name in total.uploads]):
                self._left_out = collector.faults
                logger.info(f"Round {server_round} is held again without {describe_faults(self._left_out)}.")
                return None, None
            checkpoint, model = total.result(server_round)
            save_checkpoint(self._kit.folder, checkpoint.number, model)
            self._loaded = checkpoint.number, model
        uploads, faults = total.digests, collector.faults
        record = records.Round(round=server_round, uploads=uploads, faults=faults, checkpoint=checkpoint)
        self._ledger.append([record])
        prune_checkpoints(self._kit.folder, self._history.head.number, self._kit.terms.retained)
        cycle = self._schedule.cycle_of(server_round)
        return None, self._publish(collector.metrics(server_round, cycle, applied=checkpoint is not None))

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterator[Message]:
        """Send every member its final copy. No model is sent just to be evaluated: that would end tracing."""
        final, owed = self._coordinator.final, self._coordinator.owed_final_copies()
        self._collector = MetricsCollector(owed, self._roster.missing(owed))
        # Those who are away are recorded too, so that theirs can follow a closed ledger.
        self._record_deliveries([] if self._history.closing else owed, final, None)
        return (self._deliver(name, final, None) for name in owed if name in self._roster.online)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord:
        """Collect the confirmations, and close the ledger."""
        for reply in replies:
            name, answer = self._open(reply)
            if isinstance(answer, Confirmation):
                self._collector.count(name, answer.evaluation)
            else:
                self._collector.blame(name, answer)
        if not self._history.closing:
            self._coordinator.halt_if_reported(self._coordinator.final, self._collector.reported_garbage)
            self._ledger.append([records.Closing(unconfirmed=self._collector.faults)])
        return self._publish(self._collector.metrics(None, self._schedule.final_cycle, applied=True))

    def _record_deliveries(
        self, clients: list[str], checkpoint: records.Checkpoint, number: int | None
    ) -> None:
        self._coordinator.stop_if_restored()
        sent = {"checkpoint": checkpoint.number, "round": number, "branch": self._history.branch}
        self._ledger.append([records.Delivery.model_validate(sent | {"client": name}) for name in clients])
        bookmark = bookmark_of(self._ledger.ledger, self._kit.terms)
        self._bookmark = sign_bookmark(self._kit.secrets.signing_key, bookmark)

    def _deliver(
        self, client: str, checkpoint: records.Checkpoint, training: tuple[int, float] | None
    ) -> Message:
        """`training` is the round and the client's share, and None for a final copy."""
        model = self._load(checkpoint)
        if self._kit.terms.watermark.fingerprint:
            pattern = Pattern(client, checkpoint.number if training else None, self._history.branch)
            model = plus(model, self._fingerprints.blocks(pattern, checkpoint.levels))
        request: FinalRequest | TrainRequest = FinalRequest(
            nonce=new_nonce(),
            client=client,
            key_id=self._kit.terms.key_id,
            digest=model.digest,
            standing=checkpoint.marks.get(client, ()),
            bookmark=self._bookmark,
        )
        if training:
            request = TrainRequest(**dict(request), round=training[0], share=training[1])
        node = self._roster.online[client]
        self._recipients[node] = client
        self._collector.bytes_down += model.size
        kind = MessageType.TRAIN if training else MessageType.EVALUATE
        return self._messenger.write(node, kind, request, self._settings.round_timeout, model)

    def _open(self, reply: Message) -> tuple[str, Joining | Upload | Confirmation | records.Fault]:
        opened = self._messenger.open(reply)
        name = self._recipients[opened.node]
        return name, opened.answer if opened.client in (None, name) else "forged"

    def _load(self, checkpoint: records.Checkpoint) -> Ciphertext:
        if not self._loaded or self._loaded[0] != checkpoint.number:
            self._loaded = checkpoint.number, load_checkpoint(self._kit.folder, checkpoint)
        return self._loaded[1]

    def _publish(self, metrics: Metrics) -> MetricRecord:
        append_metrics(self._kit.folder, metrics)
        logger.info(metrics.describe(self._schedule.rounds))
        figures = metrics.model_dump(include={"accuracy", "wmdacc", "seconds"}, exclude_none=True)
        return MetricRecord(figures)
