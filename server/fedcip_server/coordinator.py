"""What happens between rounds: the owner's orders, waiting for members, and stopping."""

import logging
from collections.abc import Callable
from typing import Literal

from flwr.serverapp import Grid

from fedcip_common.config.models import MAX_ADDITIONS
from fedcip_common.config.schedule import MIN_UPLOADS, Schedule
from fedcip_common.config.steering import Steering
from fedcip_common.errors import RunStoppedError
from fedcip_common.kit.checkpoints import prune_checkpoints
from fedcip_common.kit.kits import ServerKit
from fedcip_common.kit.progress import Metrics, Status, describe_faults, write_status
from fedcip_common.ledger import records
from fedcip_common.ledger.file import LedgerWriter
from fedcip_common.ledger.orders import is_due, orders_stamp, read_orders
from fedcip_server.cohorts import Sample, draw, failed_attempts
from fedcip_server.monitor import Monitor
from fedcip_server.recovery import gap
from fedcip_server.roster import Roster

MOST_ATTEMPTS = 5
"""At one round, before the run stops."""
ADVICE: dict[records.Fault, str] = {
    "not-finite": "Training gave NaN or infinity: check the data, or amend to a lower learning-rate.",
    "out-of-range": "Training drove weights past what can be encrypted: amend to a lower learning-rate.",
    "bad-setup": "The cause is in client.log, in that client's kit.",
    "failed": "The cause is in client.log, in that client's kit.",
}

logger = logging.getLogger(__name__)


class Coordinator:
    def __init__(self, kit: ServerKit, ledger: LedgerWriter, roster: Roster) -> None:
        self._kit, self._ledger, self._roster, self._history = kit, ledger, roster, ledger.history
        self._resumed_at = len(self._history.rounds)
        self._orders: tuple[object, list[records.Order]] = None, []
        self._carry_out((records.Amended,))

    @property
    def settings(self) -> Steering:
        return self._kit.terms.steering(self._history)

    @property
    def schedule(self) -> Schedule:
        return self._kit.terms.schedule(self.settings.rounds)

    def next_round(self, grid: Grid) -> int | None:
        """Wait until a round can start, and return its number. None means that training is over."""
        if not self._training_goes_on():
            return None
        if len(self._history.rounds) == self._resumed_at:
            self.await_everyone(grid, self._needed_for_training)
        else:
            self._await(grid, self._needed_for_training, self._enough_are_online)
        if not self._training_goes_on():  # An order may have come during the wait.
            return None
        self._roster.refresh(grid)
        self.stop_if_restored()
        if len(self._roster.online) < MIN_UPLOADS:
            missing = self._roster.missing(self._history.active)
            raise RunStoppedError(
                f"A round needs {MIN_UPLOADS} members, and {len(self._roster.online)} are ready. "
                + _explain("Missing", missing)
            )
        self._report("running")
        return self._history.done + 1

    def keep_watch(self, grid: Grid) -> None:
        """In a long round, members are still admitted and shut out, and the status says who is online."""
        self._carry_out((records.Enrolled, records.Revoked, records.Reissued))
        before = set(self._roster.online)
        self._roster.refresh(grid)
        if set(self._roster.online) != before:
            self._report("running")

    def cohort(self, round_number: int, sample: Sample) -> list[str]:
        history, cycle = self._history, self.schedule.cycle_of(round_number)
        if drawn := draw(history, cycle, self._roster.online, self.settings.fraction, sample):
            self._ledger.append([drawn])
        cohort = [name for name in history.cohorts[cycle].drawn if name not in history.revoked]
        if len(history.upload_digests) + len(cohort) > MAX_ADDITIONS:
            raise RunStoppedError(
                f"Sums stay exact for {MAX_ADDITIONS:,} uploads, and no more. Give `fedcip finish`."
            )
        return cohort

    @property
    def final(self) -> records.Checkpoint:
        if self._history.final is None:
            raise RuntimeError("Training is not over.")
        return self._history.final

    def owed_final_copies(self) -> list[str]:
        revoked = {order.client for order in self._carry_out() if isinstance(order, records.Revoked)}
        closing = self._history.closing
        return [
            name for name in (closing.unconfirmed if closing else self._history.active) if name not in revoked
        ]

    def await_everyone(self, grid: Grid, names: Callable[[], list[str]]) -> None:
        self._await(grid, names, lambda wanted: "absent" not in self._roster.missing(wanted).values())

    def halt_if_reported(self, checkpoint: records.Checkpoint, reporters: tuple[str, ...]) -> None:
        if reporters:
            self._ledger.append([records.Halted(checkpoint=checkpoint.number, clients=reporters)])
            self._stop_if_halted()

    def stop_if_restored(self) -> None:
        if restored := self._history.restored:
            raise RunStoppedError(
                f"The server's kit was restored from a copy: {restored.witness} has seen records that its "
                f"ledger lacks, after checkpoint {restored.since}. Nothing is sent until the owner, with a "
                "new hand-over, gives `fedcip proceed`. That records the gap, and repeats the lost rounds."
            )

    def close(self, final: Metrics) -> None:
        """After the final copies, which give the last checkpoint its first evaluation."""
        history, number = self._history, self.final.number
        if history.closing:
            confirmed = tuple(name for name in final.cohort if name not in final.faults)
            self._ledger.append([records.Confirmed(clients=confirmed)] if confirmed else [])
            return
        if number not in history.measured and final.evaluation:
            self._pause_for(
                Monitor(self.settings.evaluation, history, (number, final.evaluation)).collapse(True)
            )
        self._ledger.append([records.Closing(unconfirmed=final.faults)])

    def report_end(self, unconfirmed: dict[str, records.Fault]) -> None:
        if unconfirmed:
            self._report(
                "stopped",
                _explain("No final copy was confirmed by", unconfirmed) + " Run again to send theirs.",
            )
        else:
            self._report("finished")

    def _needed_for_training(self) -> list[str]:
        self._carry_out()
        return [] if self._history.final else self._history.active

    def _enough_are_online(self, names: list[str]) -> bool:
        return len(names) - len(self._roster.missing(names)) >= min(MIN_UPLOADS, len(names))

    def _await(
        self, grid: Grid, names: Callable[[], list[str]], suffice: Callable[[list[str]], bool]
    ) -> None:
        """An order may change who is waited for, so `names` is asked again and again."""

        def ready() -> bool:
            return suffice(names())

        def missing() -> str:
            return describe_faults(self._roster.missing(names()))

        self._roster.wait(grid, ready, lambda: self._report("waiting", f"Waiting for {missing()}."))
        if not ready():
            logger.info(f"After {self.settings.join_timeout:g} s, still missing: {missing()}.")

    def _training_goes_on(self) -> bool:
        self._carry_out()
        self.stop_if_restored()
        self._stop_if_halted()
        history, monitor = self._history, Monitor(self.settings.evaluation, self._history)
        self._stop_if_paused()
        if history.final:
            return False
        self._stop_if_too_late()
        if history.done >= self.settings.rounds or monitor.is_out_of_patience:
            self._finish(monitor)
            return False
        self._pause_for(monitor.collapse(False))
        if min(len(failed_attempts(history)), len(history.rounds) - self._resumed_at) >= MOST_ATTEMPTS:
            raise RunStoppedError(
                f"Round after round has had fewer than {MIN_UPLOADS} good uploads, so the run has stopped. "
                + _explain("Left out of the last", history.rounds[-1].faults)
            )
        return True

    def _finish(self, monitor: Monitor) -> None:
        history, final = self._history, monitor.final
        if final is None:
            raise RunStoppedError(
                f"The run should end on the best {next(iter(self.settings.evaluation.monitorable))}, which "
                "no member has reported. The cause may be in their client.log. `fedcip finish` ends it on "
                "the newest model."
            )
        if final == history.head.number:
            self._pause_for(monitor.collapse(True))
        self._ledger.append([records.Finishing(checkpoint=final, branch=history.branch, halt=history.halts)])

    def _pause_for(self, reason: str | None) -> None:
        self._ledger.append([records.Paused(reason=reason)] if reason else [])
        self._stop_if_paused()

    def _stop_if_paused(self) -> None:
        history = self._history
        if history.paused:
            number = history.round_of[history.best or 0]
            best = f"`fedcip finish` ends the run on the best model, that of round {number}. "
            choice = (
                "keeps the final copies as they are"
                if history.final
                else "goes on, after `fedcip amend` if you wish"
            )
            raise RunStoppedError(
                f"{history.paused.reason} The owner must decide. {best * bool(history.best)}`fedcip proceed` "
                f"{choice}."
            )

    def _stop_if_too_late(self) -> None:
        """An order to finish on a checkpoint that has been deleted meanwhile."""
        order = next((each for each in self._orders[1][::-1] if isinstance(each, records.Finishing)), None)
        if order and order.branch == self._history.branch and order.checkpoint in self._history.round_of:
            number = self._history.round_of[order.checkpoint or 0]
            raise RunStoppedError(
                f"The model of round {number} is no longer kept. Give `fedcip finish` again, with a new "
                "hand-over."
            )

    def _stop_if_halted(self) -> None:
        if halt := self._history.halted:
            raise RunStoppedError(
                f"Checkpoint {halt.checkpoint} decrypts to garbage, according to {', '.join(halt.clients)}. "
                "The owner must decide: `fedcip proceed` checks it and lifts a false alarm, and `fedcip "
                "finish` ends the run on the last sound model."
            )

    def _carry_out(self, kinds: tuple[type, ...] = (object,)) -> list[records.Order]:
        if (stamp := orders_stamp(self._kit.folder)) != self._orders[0]:
            self._orders = stamp, read_orders(self._kit.folder, self._kit.terms.owner_key)
        orders = self._orders[1]
        for order in orders:
            if not (isinstance(order, kinds) and is_due(order, self._history, self._kit.terms.retained)):
                continue
            if isinstance(order, records.Resuming):
                self._ledger.append([gap(self._kit, self._history, order)])
                prune_checkpoints(self._kit.folder, self._history, self._kit.terms.retained)
            else:
                self._ledger.append([order])
            if isinstance(order, records.Reissued):
                self._roster.forget(order.client)
        return orders

    def _report(self, state: Literal["waiting", "running", "finished", "stopped"], message: str = "") -> None:
        write_status(
            self._kit.folder, Status(state=state, message=message, online=tuple(sorted(self._roster.online)))
        )
        if message:
            logger.info(message)


def _explain(lead: str, faults: dict[str, records.Fault]) -> str:
    advice = dict.fromkeys(ADVICE[fault] for fault in faults.values() if fault in ADVICE)
    return " ".join([f"{lead}: {describe_faults(faults)}.", *advice]) if faults else ""
