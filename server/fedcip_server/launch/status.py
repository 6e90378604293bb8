"""Where a run stands, from the server's kit or a hand-over."""

import copy
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from fedcip_common.errors import InputError
from fedcip_common.files import locked
from fedcip_common.kit.credentials import CONTACT_FILE
from fedcip_common.kit.handover import ledger_in, terms_in
from fedcip_common.kit.kits import SECRETS_FILE
from fedcip_common.kit.progress import describe_figure, read_metrics, read_status
from fedcip_common.ledger.file import LEDGER_FILE
from fedcip_common.ledger.history import History
from fedcip_common.ledger.orders import clash, is_due, read_orders, with_membership_orders
from fedcip_common.ledger.records import Order
from fedcip_common.schema import Schema

State = Literal["not-running", "waiting", "running", "finished", "stopped", "failed"]


class RunStatus(Schema):
    format: Literal["fedcip-status/1"] = "fedcip-status/1"
    state: State
    message: str
    handed_over: datetime | None
    """When, if this was read from a hand-over and not from the server's kit."""
    round: int
    """How many are done."""
    rounds: int
    cycle: int
    cycles: int
    cohort: tuple[str, ...]
    online: tuple[str, ...]
    offline: tuple[str, ...]
    revoked: tuple[str, ...]
    accuracy: float | None
    metrics: dict[str, float]
    """The latest value of each."""
    best_round: int | None
    final_round: int | None
    """The round whose model the final copies are."""
    pending_orders: int
    refused_orders: tuple[str, ...] = ()
    """Why each can never be carried out."""

    def describe(self) -> str:
        rows = {
            "State": f"{self.state}. {self.message}" if self.message else self.state,
            "As of": self.handed_over
            and f"{self.handed_over:%Y-%m-%d %H:%M:%S} UTC, when it was handed over",
            "Round": f"{self.round} of {self.rounds} done",
            "Cycle": f"{self.cycle} of {self.cycles}",
            "Accuracy": "not known yet" * (not self.metrics)
            if self.accuracy is None
            else f"{self.accuracy:.2%}",
            "Metrics": "  ".join(
                describe_figure(*each) for each in self.metrics.items() if each[0] != "accuracy"
            ),
            "Best": self.best_round and f"the model of round {self.best_round}",
            "Final": self.final_round and f"the model of round {self.final_round}",
            "Cohort": ", ".join(self.cohort),
            "Online": ", ".join(self.online) or "nobody",
            "Offline": ", ".join(self.offline),
            "Revoked": ", ".join(self.revoked),
            "Orders": self.pending_orders and f"{self.pending_orders} not yet carried out",
            "Refused": " ".join(self.refused_orders),
        }
        return "\n".join(f"{label:<9} {text}" for label, text in rows.items() if text)


def status_of(folder: Path) -> RunStatus:
    history, status = ledger_in(folder).history, read_status(folder)
    terms = terms_in(folder)
    schedule, is_kit = terms.schedule(terms.steering(history).rounds), (folder / SECRETS_FILE).exists()
    state: State = status.state if status else "not-running"
    if is_kit and state in ("waiting", "running") and not _is_in_use(folder):
        state = "not-running"
    online = status.online if status and state in ("waiting", "running") else ()
    done = history.done
    cycle = schedule.cycle_of(max(1, done if history.final else min(done + 1, schedule.rounds)))
    cohort = history.cohorts[cycle].drawn if cycle in history.cohorts and not history.final else ()
    orders = list(dict.fromkeys(read_orders(folder, terms.owner_key)))
    handed_over = datetime.fromtimestamp((folder / LEDGER_FILE).stat().st_mtime, UTC)
    metrics = {name: value for each in read_metrics(folder) for name, value in each.figures.items()}
    return RunStatus(
        state=state,
        message=status.message if status and state == status.state else "",
        handed_over=None if is_kit else handed_over,
        round=done,
        rounds=schedule.rounds,
        cycle=cycle,
        cycles=schedule.cycles,
        cohort=tuple(name for name in cohort if name not in history.revoked),
        online=tuple(name for name in history.active if name in online),
        offline=tuple(name for name in history.active if name not in online),
        revoked=tuple(sorted(history.revoked)),
        accuracy=metrics.get("accuracy"),
        metrics=metrics,
        best_round=history.best and history.round_of[history.best],
        final_round=history.round_of[history.final.number] if history.final else None,
        pending_orders=sum(is_due(order, history, terms.retained) for order in orders),
        refused_orders=_refusals(history, orders),
    )


def _refusals(history: History, orders: list[Order]) -> tuple[str, ...]:
    obeyed = with_membership_orders(copy.deepcopy(history), orders)
    return tuple(reason for order in orders if (reason := clash(order, obeyed)))


def _is_in_use(kit: Path) -> bool:
    """By the ServerApp, or by a launcher that is starting one."""
    try:
        with locked(kit, "", patience=0), locked(kit / CONTACT_FILE, "", patience=0):
            return False
    except InputError:
        return True
