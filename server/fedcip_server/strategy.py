"""The server's side of a federation, round by round.

Its rules:

1. It only adds ciphertexts, and has no key that opens one.
2. A delivery is in the ledger before it is sent.
3. A checkpoint is on disk and in the ledger before anyone is sent it, so no two sums share a parent.
4. A sum is never applied if it has fewer than three uploads, or if one of them outweighs all the others.
5. After a report of garbage nothing is sent until the owner decides, or clients would be a decryption oracle.
6. Once a final copy may exist nobody trains again, so its fingerprint stays independent of every other model.
7. A kit that was restored from a copy sends nothing until the owner decides.
8. Nothing that a subclass returns can break these.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedcip_common.config.schedule import MAX_SHARE, MIN_UPLOADS, hides_each, shares
from fedcip_common.config.steering import RoundConfig
from fedcip_common.kit.checkpoints import prune_checkpoints
from fedcip_common.kit.kits import ServerKit
from fedcip_common.kit.progress import Metrics, append_metrics, describe_faults
from fedcip_common.ledger import records
from fedcip_common.ledger.file import LedgerWriter
from fedcip_common.protocol.messages import Confirmation, Upload
from fedcip_common.randomness import source
from fedcip_server import refusals
from fedcip_server.aggregation import RoundSum
from fedcip_server.coordinator import Coordinator
from fedcip_server.deliveries import Deliveries
from fedcip_server.kit import open_server_kit, read_server_settings, reporting_errors
from fedcip_server.messaging import Messenger, Polling, polling_for
from fedcip_server.metrics import MetricsCollector, Reported, guarded_mean
from fedcip_server.monitor import Monitor
from fedcip_server.roster import Roster

logger = logging.getLogger(__name__)


class EncryptedFedAvg(Strategy):
    """FedAvg on ciphertext. Its model, settings and progress come from the kit, so it resumes by itself.

    A subclass may override `sample_members`, `aggregate_metric` and `on_metrics`, and may add to the `config`
    of `configure_train` and `configure_evaluate` before it passes that on.
    """

    def __init__(self, kit: str | PathLike[str], polling: Polling | None = None, **options: object) -> None:
        refusals.refuse_options(options)
        self._folder, self._polling = Path(kit), polling

    def sample_members(self, cycle: int, eligible: list[str], count: int) -> Sequence[str]:
        """Who joins this cycle's cohort. Tracing by marks works best if they are drawn at random."""
        return source("cohorts").sample(eligible, count)

    def aggregate_metric(self, name: str, reports: Mapping[str, Reported]) -> float | None:
        """The federation's value of a metric, from each member's."""
        return guarded_mean(reports.values())

    def on_metrics(self, metrics: Metrics) -> None:
        """Called after each round, and after the final copies."""

    def summary(self) -> None:
        members, rounds = len(self._history.active), self._coordinator.settings.rounds
        logger.info(f"{members} members, {self._history.done} of {rounds} rounds done.")

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord | None = None,
        num_rounds: int | None = None,
        timeout: float | None = None,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: object = None,
    ) -> Result:
        """Run from wherever the ledger ends. Flower's own `start` holds all replies and cannot resume."""
        with open_server_kit(self._folder) as kit, reporting_errors(self._folder):
            self._open(kit, self._polling or polling_for(grid))
            refusals.refuse_start(
                self._coordinator.settings, initial_arrays, num_rounds, timeout, evaluate_fn
            )
            self.summary()
            config: dict[str, Any] = {**read_server_settings(kit.folder).train_config, **(train_config or {})}
            return self._run(grid, config, {**(evaluate_config or {})})

    def _open(self, kit: ServerKit, polling: Polling) -> None:
        self._kit = kit
        self._ledger = LedgerWriter(kit.folder, kit.secrets.signing_key, kit.read_ledger(kit.folder))
        self._history = self._ledger.history
        self._messenger = Messenger(self._history, kit.secrets.signing_key, polling)
        self._roster = Roster(kit.terms, self._ledger, self._messenger, polling)
        self._coordinator = Coordinator(kit, self._ledger, self._roster)
        self._deliveries = Deliveries(kit, self._ledger, self._messenger, self._roster)
        self._collector = self._collecting((), {})
        self._samples: dict[str, int] = {}
        """Of those who train in this round."""
        self._config: RoundConfig = {}
        self._left_out: dict[str, records.Fault] = {}
        """Of a round that is being held again."""

    def _run(self, grid: Grid, train_config: dict[str, Any], evaluate_config: dict[str, Any]) -> Result:
        result, coordinator = Result(), self._coordinator
        while number := coordinator.next_round(grid):
            messages = self.configure_train(number, ArrayRecord(), ConfigRecord({**train_config}), grid)
            replies = self._messenger.exchange(grid, messages, coordinator.keep_watch)
            arrays, metrics = self.aggregate_train(number, replies)
            refusals.refuse_arrays(arrays)
            if metrics:
                result.train_metrics_clientapp[number] = metrics
        last = self._history.done
        if not self._history.closing or coordinator.owed_final_copies():
            coordinator.await_everyone(grid, coordinator.owed_final_copies)
            messages = self.configure_evaluate(last, ArrayRecord(), ConfigRecord(evaluate_config), grid)
            metrics = self.aggregate_evaluate(last, self._messenger.exchange(grid, messages))
            result.evaluate_metrics_clientapp[last] = metrics
        coordinator.report_end(self._collector.faults)
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterator[Message]:
        """Record this round's deliveries. Each message is made only when it can be sent."""
        refusals.refuse_arrays(arrays)
        self._config = refusals.plain_config(config)
        cohort = self._coordinator.cohort(server_round, self.sample_members)
        missing = self._roster.missing(cohort) | self._left_out
        present = [name for name in cohort if name not in missing]
        if len(present) < MIN_UPLOADS:
            self._collector, self._samples = self._collecting(missing, missing), {}
            return iter(())
        self._collector, checkpoint = self._collecting(cohort, missing), self._history.head
        self._samples = {name: self._history.joined[name].samples for name in present}
        self._coordinator.stop_if_restored()
        self._deliveries.record(present, checkpoint, server_round)

        def deliveries() -> Iterator[Message]:
            for name, share in shares(self._samples).items():
                yield self._deliver(name, checkpoint, (server_round, share))

        return deliveries()

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Sum the uploads, and make the result the next checkpoint.

        If dropouts have left one upload heavier than all the others, the sum is discarded and nothing is
        recorded. The round is then held again among those who answered, with their shares worked out anew.
        """
        collector, parent = self._collector, self._history.head
        settings, schedule = self._coordinator.settings, self._coordinator.schedule
        total = self._sum(replies)
        self._coordinator.halt_if_reported(parent, collector.reported_garbage)

        is_applied, self._left_out = len(total.uploads) >= MIN_UPLOADS, {}
        if is_applied and not hides_each([shares(self._samples)[name] for name in total.uploads]):
            self._left_out = collector.faults
            logger.info(f"Round {server_round} is held again without {describe_faults(self._left_out)}.")
            return None, None
        metrics = collector.metrics(
            server_round, schedule.cycle_of(server_round), is_applied, self.aggregate_metric
        )
        checkpoint = None
        if is_applied:
            checkpoint, model = total.save(schedule.mark_written_in(server_round, self._history.branch))
            self._deliveries.keep(checkpoint, model)
        record = records.Round(
            round=server_round,
            uploads=total.digests,
            faults=collector.faults,
            checkpoint=checkpoint,
            evaluation=metrics.evaluation,
            tested=collector.tested,
            best=Monitor(settings.evaluation, self._history, (parent.number, metrics.evaluation)).best,
            config=self._config,
        )
        self._ledger.append([record])
        prune_checkpoints(self._kit.folder, self._history, self._kit.terms.retained)
        rate = settings.training.learning_rate * settings.training.lr_factor(server_round, settings.rounds)
        whole = sum(self._samples.values())
        capped = {name: count / whole for name, count in self._samples.items() if count > MAX_SHARE * whole}
        return None, self._publish(metrics.model_copy(update={"learning_rate": rate, "capped": capped}))

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterator[Message]:
        """Send every member its final copy. No model is sent just to be evaluated: that would end tracing."""
        refusals.refuse_arrays(arrays)
        self._config = refusals.plain_config(config)
        final, owed = self._coordinator.final, self._coordinator.owed_final_copies()
        self._collector = self._collecting(owed, self._roster.missing(owed))
        self._coordinator.stop_if_restored()
        # Those who are away are recorded too, so that theirs can follow a closed ledger.
        self._deliveries.record([] if self._history.closing else owed, final, None)
        return (self._deliver(name, final, None) for name in owed if name in self._roster.online)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord:
        """Collect the confirmations, and close the ledger."""
        collector, coordinator = self._collector, self._coordinator
        for reply in replies:
            name, answer, _ = self._deliveries.open(reply)
            if isinstance(answer, Confirmation):
                collector.count(name, answer.assessment)
            else:
                collector.blame(name, answer)
        self._deliveries.parcels.clear()
        if not self._history.closing:
            coordinator.halt_if_reported(coordinator.final, collector.reported_garbage)
        metrics = collector.metrics(None, coordinator.schedule.final_cycle, True, self.aggregate_metric)
        published = self._publish(metrics)
        coordinator.close(metrics)
        return published

    def _sum(self, replies: Iterable[Message]) -> RoundSum:
        total = RoundSum(self._kit, self._history, self._deliveries.load(self._history.head))
        for reply in replies:
            name, answer, ciphertext = self._deliveries.open(reply)
            if not isinstance(answer, Upload):
                self._collector.blame(name, answer)
            elif fault := total.add(name, answer, ciphertext):
                self._collector.blame(name, fault)
            else:
                self._collector.count(name, answer.assessment)
                self._collector.count_training(name, answer.training, self._samples[name])
        self._deliveries.parcels.clear()
        self._collector.bytes_up = total.size
        return total

    def _collecting(self, cohort: Iterable[str], missing: dict[str, records.Fault]) -> MetricsCollector:
        return MetricsCollector(cohort, missing, self._coordinator.settings.evaluation)

    def _deliver(
        self, name: str, checkpoint: records.Checkpoint, training: tuple[int, float] | None
    ) -> Message:
        message, size = self._deliveries.write(name, checkpoint, self._config, training)
        self._collector.bytes_down += size
        return message

    def _publish(self, metrics: Metrics) -> MetricRecord:
        append_metrics(self._kit.folder, metrics)
        logger.info(metrics.describe(self._coordinator.settings.rounds))
        self.on_metrics(metrics)
        training = {f"train-{name}": value for name, value in metrics.training.items()}
        others = metrics.model_dump(include={"wmdacc", "seconds"}, exclude_none=True)
        return MetricRecord(others | training | metrics.evaluation)
