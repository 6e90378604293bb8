"""What the server says about its run: a line of metrics for each round, and its present state."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import Field

from fedcip_common.files import write_durably
from fedcip_common.ledger.records import Fault
from fedcip_common.schema import Schema

METRICS_FILE = "metrics.jsonl"
STATUS_FILE = "status.json"


class Metrics(Schema):
    round: int | None
    """None for the delivery of the final copies."""
    cycle: int
    cohort: tuple[str, ...]
    faults: dict[str, Fault]
    applied: bool
    accuracy: float | None
    wmdacc: float | None
    """Both are of the model that was delivered, as its recipients report them."""
    evaluation: dict[str, float] = Field(default_factory=dict)
    """Likewise, every metric that they report."""
    training: dict[str, float] = Field(default_factory=dict)
    learning_rate: float | None = None
    capped: dict[str, float] = Field(default_factory=dict)
    """A member whose share was cut to a half, with its share of the cohort's samples."""
    bytes_down: int
    bytes_up: int
    seconds: float

    @property
    def figures(self) -> dict[str, float]:
        """`evaluation`, also for a line that has only an accuracy."""
        return ({} if self.accuracy is None else {"accuracy": self.accuracy}) | self.evaluation

    def describe(self, rounds: int) -> str:
        stage = "final copies" if self.round is None else f"round {self.round}/{rounds}, cycle {self.cycle}"
        cohort = " ".join(self.cohort) if len(self.cohort) <= 5 else f"{len(self.cohort)} clients"
        figures = describe_figures(self.figures, self.training)
        wmdacc = "-" if self.wmdacc is None else f"{self.wmdacc:.3f}"
        line = (
            f"{stage:<23} {figures}  WMdacc {wmdacc:>5}  down {self.bytes_down / 1e6:.1f} MB  "
            f"up {self.bytes_up / 1e6:.1f} MB  {self.seconds:.1f} s  {cohort}"
        )
        for name, share in self.capped.items():
            line += f"\n  {name} has {share:.0%} of the cohort's samples, and counts for half"
        if self.faults:
            line += f"\n  left out: {describe_faults(self.faults)}"
        return line if self.applied else f"{line}\n  the sum was not applied, so the round is held again"


class Status(Schema):
    state: Literal["waiting", "running", "finished", "stopped", "failed"]
    """A stopped run needs someone to act. A failed one met a fault, and can be started again."""
    message: str = ""
    online: tuple[str, ...] = ()


def describe_figure(name: str, value: float) -> str:
    return f"{name} {value:>7.2%}" if name == "accuracy" and 0 <= value <= 1 else f"{name} {value:#.4g}"


def describe_figures(evaluation: Mapping[str, float], training: Mapping[str, float]) -> str:
    figures = {**evaluation, **{f"training {name}": value for name, value in training.items()}}
    return "  ".join(describe_figure(*each) for each in sorted(figures.items())) or "no metrics"


def describe_faults(faults: dict[str, Fault], most: int = 10) -> str:
    listed = ", ".join(f"{name} ({fault})" for name, fault in sorted(faults.items())[:most])
    return listed + (f" and {len(faults) - most} more" if len(faults) > most else "")


def append_metrics(folder: Path, metrics: Schema) -> None:
    with (folder / METRICS_FILE).open("a+b") as file:
        file.seek(0)
        file.truncate(file.read().rfind(b"\n") + 1)  # A crash may have left half a line.
        file.write(metrics.model_dump_json().encode() + b"\n")


def read_metrics(folder: Path) -> list[Metrics]:
    """They are no evidence, so a line that is blank, damaged or half written is passed over."""
    path, metrics = folder / METRICS_FILE, []
    for line in path.read_bytes().split(b"\n")[:-1] if path.exists() else []:
        with suppress(ValueError):
            metrics.append(Metrics.model_validate_json(line))
    return metrics


def write_status(folder: Path, status: Status) -> None:
    write_durably(folder / STATUS_FILE, status.model_dump_json().encode())


def read_status(folder: Path) -> Status | None:
    path = folder / STATUS_FILE
    return Status.model_validate_json(path.read_bytes()) if path.exists() else None
