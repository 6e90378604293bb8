"""What happens between rounds: the owner's orders, waiting for members, drawing cohorts, and stopping."""

import logging
from collections.abc import Callable
from typing import Literal

from flwr.serverapp import Grid

from fedcip_common.config.schedule import MIN_UPLOADS, cohort_size
from fedcip_common.errors import RunStoppedError
from fedcip_common.kit.checkpoints import prune_checkpoints
from fedcip_common.kit.kits import ServerKit
from fedcip_common.kit.progress import Status, describe_faults, write_status
from fedcip_common.ledger import records
from fedcip_common.ledger.file import LedgerWriter
from fedcip_common.ledger.orders import is_due, orders_stamp, read_orders
from fedcip_common.randomness import source
from fedcip_server.recovery import gap
from fedcip_server.roster import Roster

ADVICE: dict[records.Fault, str] = {
    "not-finite": "Training gave NaN or infinity: check the data, and try a lower learning-rate.",
    "out-of-range": "Training drove weights past the range that can be encrypted: try a lower learning-rate.",
    "bad-setup": "The cause is in client.log, in that client's kit.",
    "failed": "The cause is in client.log, in that client's kit.",
}

logger = logging.getLogger(__name__)


class Coordinator:
    def __init__(self, kit: ServerKit, ledger: LedgerWriter, roster: Roster) -> None:
        self._kit, self._ledger, self._roster = kit, ledger, roster
        self._history, self._settings = ledger.history, kit.terms.federation
        self._resumed_at = len(self._history.rounds)
        self._orders: tuple[object, list[records.Order]] = None, []

    def next_round(self, grid: Grid) -> int | None:
        """Wait until a round can start, and return its number. None means that training is over."""
        if not self._training_goes_on():
            return None
        number = len(self._history.rounds) + 1
        drawn = self._history.cohorts.get(self._settings.schedule.cycle_of(number))
        if number == self._resumed_at + 1:
            self.await_everyone(grid, lambda: self._needed_for_training(None))
        else:
            self._await(grid, lambda: self._needed_for_training(drawn), self._enough_are_online)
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
        return number

    def keep_watch(self, grid: Grid) -> None:
        """In a long round, members are still admitted and shut out, and the status says who is online."""
        self._carry_out((records.Enrolled, records.Revoked))
        before = set(self._roster.online)
        self._roster.refresh(grid)
        if set(self._roster.online) != before:
            self._report("running")

    def cohort(self, cycle: int) -> list[str]:
        """Drawn once for each cycle, from the members who are online."""
        if cycle not in self._history.cohorts:
            eligible = sorted(self._roster.online)
            size = max(MIN_UPLOADS, cohort_size(self._settings.fraction, len(self._history.active)))
            drawn = sorted(source("cohorts").sample(eligible, min(size, len(eligible))))
            self._ledger.append([records.Cohort(cycle=cycle, eligible=tuple(eligible), drawn=tuple(drawn))])
        return [name for name in self._history.cohorts[cycle].drawn if name not in self._history.revoked]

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

    def report_finished(self, unconfirmed: dict[str, records.Fault]) -> None:
        note = _explain("No final copy was confirmed by", unconfirmed) + " Run again to send theirs."
        self._report("finished", note if unconfirmed else "")

    def _needed_for_training(self, cohort: records.Cohort | None) -> list[str]:
        self._carry_out()
        active = [] if self._history.final else self._history.active
        return [name for name in active if not cohort or name in cohort.drawn]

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
            logger.info(f"After {self._settings.join_timeout:g} s, still missing: {missing()}.")

    def _training_goes_on(self) -> bool:
        self._carry_out()
        self.stop_if_restored()
        self._stop_if_halted()
        history = self._history
        if history.final:
            return False
        over = len(history.rounds) >= self._settings.rounds
        # A cycle can be lost to one unlucky cohort. More than that, and the rounds are being wasted.
        patience = self._settings.cycle_rounds + 2
        recent = history.rounds[max(self._resumed_at, len(history.rounds) - patience) :]
        stuck = len(recent) == patience and not any(each.checkpoint for each in recent)
        if (over and not history.is_trained) or (stuck and not over):
            raise RunStoppedError(
                f"Round after round has had fewer than {MIN_UPLOADS} good uploads, so the run has stopped. "
                + _explain("Left out of the last", history.rounds[-1].faults)
            )
        if over:
            self._ledger.append([records.Finishing(checkpoint=history.head.number, branch=history.branch)])
        return not over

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
            if not (isinstance(order, kinds) and is_due(order, self._history)):
                continue
            if isinstance(order, records.Resuming):
                self._ledger.append([gap(self._kit, self._history, order)])
                prune_checkpoints(self._kit.folder, self._history.head.number, self._kit.terms.retained)
            else:
                self._ledger.append([order])
        return orders

    def _report(self, state: Literal["waiting", "running", "finished"], message: str = "") -> None:
        write_status(
            self._kit.folder, Status(state=state, message=message, online=tuple(sorted(self._roster.online)))
        )
        if message:
            logger.info(message)


def _explain(lead: str, faults: dict[str, records.Fault]) -> str:
    advice = dict.fromkeys(ADVICE[fault] for fault in faults.values() if fault in ADVICE)
    return " ".join([f"{lead}: {describe_faults(faults)}.", *advice]) if faults else ""
