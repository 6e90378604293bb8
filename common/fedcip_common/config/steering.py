"""The settings that steer a run. No evidence rests on them, so the owner may amend them while it lasts."""

import re
from math import cos, pi
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from fedcip_common.config.loading import Section

USUAL_METRICS = ("accuracy", "rmse", "loss", "auc")
"""What members may report unless other names are declared. The first that they do report is monitored."""
_BETTER = {
    "min": r"loss|err(or)?|r?mse|mae|mape|perplexity|nll|brier|wer",
    "max": r"acc(uracy)?|au(ro|pr)?c|f1|precision|recall|sensitivity|specificity|dice|m?iou|r2",
}


def _check_device(device: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise ValueError(f"should be auto, cpu, cuda or cuda:N, not {device!r}.")
    return device


def _check_optimizer(name: str) -> str:
    if name not in ("sgd", "adam") and ":" not in name:
        raise ValueError(f"should be sgd, adam or package.module:function, not {name!r}.")
    return name


def _check_metrics(names: list[str]) -> list[str]:
    for name in names:
        if not re.fullmatch(r"\w[\w ./@-]{0,39}", name) or names.count(name) > 1:
            raise ValueError(f"each needs its own name, of up to 40 letters and digits, and not {name!r}.")
    return names


Device = Annotated[str, AfterValidator(_check_device)]
MetricNames = Annotated[list[str], Field(max_length=32), AfterValidator(_check_metrics)]
Rounds = Annotated[int, Field(ge=1, le=10_000)]
Positive = Annotated[float, Field(gt=0)]
Mode = Literal["min", "max"]
Objective = Literal["classification", "regression"]
_Plain = bool | int | float | str
RoundConfig = dict[str, _Plain | list[_Plain]]
"""What a strategy tells the members' own functions."""


class Training(Section):
    epochs: int = Field(default=2, ge=1)
    learning_rate: Positive = 0.01
    batch_size: int = Field(default=64, ge=1)
    optimizer: Annotated[str, AfterValidator(_check_optimizer)] = "sgd"
    momentum: float = Field(default=0.9, ge=0, lt=1)
    weight_decay: float = Field(default=0, ge=0)
    precision: Literal["auto", "mixed", "full"] = "auto"
    device: Device = "auto"
    lr_schedule: Literal["constant", "cosine", "linear"] = "constant"
    lr_decay: float = Field(default=1, gt=0, le=1)
    warmup_rounds: int = Field(default=0, ge=0)
    server_learning_rate: float = Field(default=1, gt=0, le=10)
    proximal_mu: float = Field(default=0, ge=0)
    class_weights: Literal["balanced"] | dict[str, Positive] | None = None

    def lr_factor(self, round_number: int, rounds: int) -> float:
        """What the learning rate is multiplied by in this round."""
        if (past := round_number - 1 - self.warmup_rounds) < 0:
            return round_number / (self.warmup_rounds + 1)
        along = past / max(rounds - self.warmup_rounds, past + 1)
        shapes = {"constant": 1.0, "linear": 1 - along, "cosine": (1 + cos(pi * along)) / 2}
        return shapes[self.lr_schedule] * self.lr_decay**past


class Evaluation(Section):
    metrics: MetricNames | None = None
    train_metrics: MetricNames | None = None
    monitor: str | None = None
    monitor_mode: Mode | None = None
    patience: int | None = Field(default=None, ge=1)
    pause_on_collapse: bool = True

    @property
    def names(self) -> list[str]:
        return list(USUAL_METRICS) if self.metrics is None else self.metrics

    @property
    def train_names(self) -> list[str]:
        return ["loss"] if self.train_metrics is None else self.train_metrics

    @property
    def ends_on_best(self) -> bool:
        return bool(self.monitor or self.patience)

    @property
    def monitorable(self) -> dict[str, Mode]:
        """The metrics by which the best model may be chosen, in order, and which way is better."""
        names = [self.monitor] if self.monitor else self.names
        return {name: mode for name in names if (mode := self.monitor_mode or _mode_of(name))}

    @model_validator(mode="after")
    def _check_monitor(self) -> Self:
        if self.monitor and self.monitor not in self.names:
            raise ValueError(f"monitor must be one of the metrics: {', '.join(self.names) or 'none'}.")
        if self.monitor_mode and not self.monitor:
            raise ValueError("monitor-mode needs monitor.")
        if self.ends_on_best and not self.monitorable:
            raise ValueError(
                "name a metric as monitor, and say with monitor-mode whether min or max is best."
            )
        return self


def _mode_of(name: str) -> Mode | None:
    words = re.split(r"[\W_]+", name.casefold())
    modes: tuple[Mode, ...] = "min", "max"
    return next((mode for mode in modes if any(re.fullmatch(_BETTER[mode], each) for each in words)), None)


class Steering(Section):
    rounds: Rounds
    fraction: float = Field(gt=0, le=1)
    round_timeout: Positive
    join_timeout: Positive
    training: Training
    evaluation: Evaluation
