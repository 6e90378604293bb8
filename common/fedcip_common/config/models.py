"""The settings of a federation, as its owner writes them, and those that each client keeps to itself."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from fedcip_common.config.loading import Section, load_settings
from fedcip_common.config.schedule import MIN_UPLOADS, Schedule, cohort_size
from fedcip_common.config.steering import (
    Device,
    Evaluation,
    Objective,
    Positive,
    RoundConfig,
    Rounds,
    Steering,
    Training,
)
from fedcip_common.errors import InputError
from fedcip_common.tables import check_encoding

BUILT_IN_DATA = ("digits", "mnist", "fashion-mnist", "cifar10")
NGRAM_TRAINING = {"optimizer": "adam", "learning_rate": 0.02, "batch_size": 128, "epochs": 1}
DIGITS_TRAINING = {"learning_rate": 0.05, "batch_size": 16}
OWN_NAME = "{client}"
"""In a path, it stands for each client's name."""
MAX_CLIENTS = 10_000
MAX_ADDITIONS = 200_000
"""CKKS noise grows with each upload added. After this many it is still far too small to move a value."""


def check_name(name: str) -> str:
    """A client's name is also that of its folder."""
    if not (name.isprintable() and re.fullmatch(r"[^\s./\\-]([^/\\]{0,62}[^\s/\\])?", name)):
        raise ValueError(
            f"{name!r} cannot name a client. Use up to 64 printable characters with no slash, "
            "and start with neither a dot nor a hyphen."
        )
    return name


def _client_names(value: object) -> tuple[str, ...]:
    if type(value) is int:
        count = value
    elif isinstance(value, list | tuple) and all(isinstance(name, str) for name in value):
        count = len(value)
    else:
        raise ValueError(f"should be a number or a list of names, not {value!r}.")
    if not MIN_UPLOADS <= count <= MAX_CLIENTS:
        raise ValueError(f"there must be from {MIN_UPLOADS} to {MAX_CLIENTS:,} clients, not {count:,}.")
    if isinstance(value, int):
        return tuple(f"client-{index:02}" for index in range(count))
    name, times = Counter(name.casefold() for name in value).most_common(1)[0]
    if times > 1:
        raise ValueError(f"{name!r} is listed {times} times.")
    return tuple(map(check_name, value))


Column = str | int
"""A name, or in a file with no header a number from 1."""
Partition = Literal["iid", "labels", "dirichlet"]


class Sources(Section):
    """Where data and code come from."""

    dataset: str = "digits"
    data_dir: str | None = None
    import_path: list[str] = Field(default_factory=list)
    loaders: str | None = None
    train: str | None = None
    evaluate: str | None = None
    label_column: Column | None = None
    text_column: Column | None = None
    encoding: Annotated[str | None, AfterValidator(check_encoding)] = None
    decimal: Literal[".", ","] | None = None


class Task(Sources):
    model: str = "mlp"
    objective: Objective | None = None
    labels: list[str] | None = Field(default=None, min_length=2)
    ignore_columns: list[Column] = Field(default_factory=list)
    category_columns: list[Column] = Field(default_factory=list)
    number_columns: list[Column] = Field(default_factory=list)
    scale: bool = True
    averaged: list[str] = Field(default_factory=list)
    image_size: int | None = Field(default=None, ge=1, le=4096)
    partition: Partition = "iid"
    concentration: float = Field(default=0.5, gt=0)

    @property
    def is_per_client(self) -> bool:
        return any(OWN_NAME in path for path in (self.dataset, self.data_dir or ""))


def _usual_fraction(settings: dict[str, Any]) -> float:
    clients = len(settings["clients"])
    return 0.5 if cohort_size(0.5, clients) >= MIN_UPLOADS else MIN_UPLOADS / clients


class Federation(Section):
    clients: Annotated[tuple[str, ...], BeforeValidator(_client_names)] = _client_names(10)
    fraction: float = Field(default_factory=_usual_fraction, gt=0, le=1)
    rounds: Rounds = 30
    cycle_rounds: int = Field(default=3, ge=1)
    seed: int = Field(default=0, ge=0, lt=2**63)
    round_timeout: Positive = 21_600
    join_timeout: Positive = 600

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.rounds, self.cycle_rounds)

    def steering(self, training: Training, evaluation: Evaluation) -> Steering:
        """The device is each member's own matter."""
        own = {name: getattr(self, name) for name in Steering.model_fields if name in Federation.model_fields}
        return Steering(**own, training=training.model_copy(update={"device": "auto"}), evaluation=evaluation)

    @model_validator(mode="after")
    def _check_cohort(self) -> Self:
        size = cohort_size(self.fraction, len(self.clients))
        if size < MIN_UPLOADS:
            raise ValueError(
                f"a fraction of {self.fraction:g} of {len(self.clients)} clients is a cohort of {size}. A "
                f"sum of fewer than {MIN_UPLOADS} updates would not hide them, so raise fraction or clients."
            )
        if size * self.rounds > MAX_ADDITIONS:
            raise ValueError(
                f"{self.rounds:,} rounds with cohorts of {size:,} add over the {MAX_ADDITIONS:,} uploads "
                "for which sums are certain to stay exact. Lower rounds or fraction."
            )
        return self


class Watermark(Section):
    fingerprint: bool = True
    bits: int | None = Field(default=None, ge=1)
    alpha: float | None = Field(default=None, gt=0, le=100)
    beta: float | None = Field(default=None, gt=0, le=100)

    @property
    def needs_marks(self) -> bool:
        """Whether they are wanted at full strength, whatever they cost."""
        return not self.fingerprint or self.bits is not None or self.alpha is not None

    @model_validator(mode="after")
    def _check_pair(self) -> Self:
        if (self.alpha is None) != (self.beta is None):
            raise ValueError("the published equations need both alpha and beta, such as 0.05 and 0.5.")
        return self


class Simulation(Section):
    keep_received: bool = False
    workers: int | None = Field(default=None, ge=1)


def split_address(address: str, any_host: bool = False) -> tuple[str, int]:
    """The host and the port. With `any_host`, the host may be left out."""
    match = re.fullmatch(r"(?:([\w.-]*)|\[([\da-fA-F:.]+)\]):(\d{1,5})", address, re.ASCII)
    if not (match and 0 < int(match[3]) < 2**16 and (match[1] or match[2] or any_host)):
        raise InputError(f"{address!r} is no address. Write HOST:PORT, such as fl.example.org:9092.")
    return match[1] or match[2] or "", int(match[3])


class Deployment(Section):
    server: str = "localhost:9092"
    offline_after: float = Field(default=60, ge=20, le=3600)
    code: list[str] = Field(default_factory=list)

    @field_validator("server")
    @classmethod
    def _check_address(cls, address: str) -> str:
        try:
            split_address(address)
        except InputError as error:
            raise ValueError(error) from None
        return address


class Server(Section):
    strategy: str | None = None
    train_config: RoundConfig = Field(default_factory=dict)


class ServerSettings(Server):
    """The server's `server.toml`."""

    import_path: list[str] = Field(default_factory=list)


class Config(Section):
    task: Task = Task()
    federation: Federation = Federation()
    training: Training = Field(default=Training(), validate_default=True)
    evaluation: Evaluation = Evaluation()
    watermark: Watermark = Watermark()
    server: Server = Server()
    simulation: Simulation = Simulation()
    deployment: Deployment = Deployment()

    @field_validator("training")
    @classmethod
    def _suit_the_model(cls, training: Training, info: ValidationInfo) -> Training:
        """Under the usual settings an n-gram's weight would hardly move, and the digits give few steps."""
        task, given = info.data.get("task"), training.model_fields_set
        suited: Mapping[str, object] = {}
        if task and task.model == "ngram":
            suited = NGRAM_TRAINING
        elif task and task.dataset == "digits" and ":" not in task.model:
            suited = {} if given & {"optimizer", *DIGITS_TRAINING} else DIGITS_TRAINING
        values = dict(training) | {name: value for name, value in suited.items() if name not in given}
        return Training.model_construct(given, **values)

    @model_validator(mode="after")
    def _check_class_weights(self) -> Self:
        if self.training.class_weights and (self.task.train or self.task.objective == "regression"):
            raise ValueError("training.class-weights is for the built-in loop, on classes.")
        return self

    @property
    def steering(self) -> Steering:
        return self.federation.steering(self.training, self.evaluation)

    def data_of_founders(self, *paths: str | None) -> set[Path]:
        """The data that these settings name, for each of the founders."""
        named = [path for path in paths if path and path not in BUILT_IN_DATA]
        return {Path(path.replace(OWN_NAME, name)) for path in named for name in self.federation.clients}


class Share(Section):
    """A client's part of a data set that all clients can see, as in an experiment."""

    index: int = Field(ge=0)
    of: int = Field(ge=1)
    partition: Partition = "iid"
    concentration: float = Field(default=0.5, gt=0)

    @model_validator(mode="after")
    def _check_index(self) -> Self:
        if self.index >= self.of:
            raise ValueError(f"index must be below {self.of}.")
        return self


class TriggerSettings(Section):
    """The options of `fedcip text make`. An empty table takes its defaults."""

    per_class: int | None = None
    words: int | None = None
    order: Literal["asc", "des"] | None = None
    copies: int | None = None


class LocalSettings(Sources):
    """A client's `client.toml`. Paths and code come from here, and never from the server."""

    device: Device = "auto"
    keep_received: bool = False
    share: Share | None = None
    triggers: TriggerSettings | None = None
    proxy_ca: str | None = None


def anchored[Located: Sources](settings: Located, base: Path) -> Located:
    """The same settings, with every relative path taken from `base`."""

    def absolute(path: str) -> str:
        return str((base / os.path.expanduser(path)).resolve())  # noqa: PTH111  Path's raises on `~name`.

    paths = {
        "dataset": settings.dataset
        if settings.dataset in ("", *BUILT_IN_DATA)
        else absolute(settings.dataset),
        "data_dir": settings.data_dir and absolute(settings.data_dir),
        "import_path": list(map(absolute, settings.import_path)),
    }
    if isinstance(settings, LocalSettings) and settings.proxy_ca:
        paths["proxy_ca"] = absolute(settings.proxy_ca)
    return settings.model_copy(update=paths)


def load_config(path: Path) -> Config:
    return anchored_config(load_settings(Config, path), path.parent)


def anchored_config(config: Config, base: Path) -> Config:
    """Paths are relative to `base`, and the user's own modules may lie there."""
    task = config.task
    hooks = task.loaders, task.train, task.evaluate, config.server.strategy
    names_code = ":" in task.model + config.training.optimizer or any(hooks)
    if names_code and not task.import_path:
        task = task.model_copy(update={"import_path": ["."]})
    return config.model_copy(update={"task": anchored(task, base)})
