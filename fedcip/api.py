"""The Python API: the runs and the audits of the command line, with functions in place of their names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from fedcip_common.bound import DEFAULT_BOUND, DEFAULT_QUERIES
from fedcip_common.config.loading import parse_settings
from fedcip_common.config.models import Config, anchored_config, load_config
from fedcip_common.errors import InputError
from fedcip_common.kit.handover import find_handovers
from fedcip_common.kit.kits import FINAL_FILE, ClientSecrets, client_folders, open_kit, open_owner_kit
from fedcip_common.kit.progress import Metrics, read_metrics
from fedcip_tracer.report.schema import ProbeReport, Report

if TYPE_CHECKING:
    from pandas import DataFrame
    from torch import nn

    from fedcip.comparison import Comparison
    from fedcip_client.hooks import EvaluateFunction, LoadersFunction, OptimizerFunction, TrainFunction
    from fedcip_common.endpoint import Endpoint
    from fedcip_server.strategy import EncryptedFedAvg

__all__ = [
    "Report",
    "Run",
    "Settings",
    "amend",
    "check",
    "compare",
    "finish",
    "init",
    "load_model",
    "predict",
    "probe",
    "proceed",
    "reissue",
    "simulate",
    "trace",
    "write_probes",
]

Place = str | PathLike[str]


class Settings(TypedDict, total=False):
    """The keys of a settings file, without their tables. Functions must be defined at the top of a module."""

    model: "str | Callable[..., nn.Module]"
    loaders: "str | LoadersFunction"
    train: "str | TrainFunction"
    evaluate: "str | EvaluateFunction"
    optimizer: "str | OptimizerFunction"
    dataset: Place
    data_dir: Place
    import_path: Sequence[str]
    label_column: str | int
    text_column: str | int
    ignore_columns: Sequence[str | int]
    category_columns: Sequence[str | int]
    number_columns: Sequence[str | int]
    encoding: str
    decimal: str
    scale: bool
    averaged: Sequence[str]
    objective: str
    labels: Sequence[str]
    image_size: int
    partition: str
    concentration: float
    clients: int | Sequence[str]
    fraction: float
    rounds: int
    cycle_rounds: int
    seed: int
    round_timeout: float
    join_timeout: float
    epochs: int
    learning_rate: float
    batch_size: int
    momentum: float
    weight_decay: float
    precision: str
    device: str
    lr_schedule: str
    lr_decay: float
    warmup_rounds: int
    server_learning_rate: float
    proximal_mu: float
    class_weights: str | dict[str, float]
    metrics: Sequence[str]
    train_metrics: Sequence[str]
    monitor: str
    monitor_mode: str
    patience: int
    pause_on_collapse: bool
    strategy: "str | type[EncryptedFedAvg]"
    train_config: dict[str, Any]
    fingerprint: bool
    bits: int
    alpha: float
    beta: float
    keep_received: bool
    server: str
    offline_after: float
    code: Sequence[str]
    workers: int


@dataclass(frozen=True)
class Run:
    """A federation's folder."""

    folder: Path

    @property
    def clients(self) -> list[str]:
        return [folder.name for folder in client_folders(self.folder)]

    @property
    def metrics(self) -> list[Metrics]:
        """One for each round, and a last one for the final copies."""
        return read_metrics(self.folder / "server")

    def kit(self, client: str) -> Path:
        if client not in self.clients:
            raise InputError(f"There is no client {client!r} in {self.folder}.")
        return self.folder / "clients" / client

    def final_copy(self, client: str) -> Path:
        """A plain state dict in safetensors."""
        return self.kit(client) / FINAL_FILE

    def write_page(self, path: Place) -> None:
        """Curves and participation, as one HTML file."""
        from fedcip.overview.writing import write_page

        write_page(find_handovers(self.folder)[0], Path(path))

    def write_tensorboard(self, folder: Place) -> None:
        from fedcip.overview.writing import write_tensorboard

        write_tensorboard(find_handovers(self.folder)[0], Path(folder))


def check(
    config: Place | None = None, *, after: Place | Run | None = None, **settings: Unpack[Settings]
) -> str:
    """Try the settings, model and data. Returns a summary, or raises InputError with every problem."""
    from fedcip.provisioning.plan import make_plan
    from fedcip.provisioning.summary import summarise

    chosen = configure(config, settings)
    return summarise(chosen, make_plan(chosen, folder_of(after) if after else None))


def init(
    out: Place, config: Place | None = None, *, after: Place | Run | None = None, **settings: Unpack[Settings]
) -> Run:
    """Make the kits, for a deployment or for plain `flwr run`. `settings` override the file `config`.

    With `after`, the first model is that federation's final one.
    """
    from fedcip.provisioning import provision

    provision(configure(config, settings), Path(out), folder_of(after) if after else None)
    return Run(Path(out))


def simulate(
    out: Place,
    config: Place | None = None,
    *,
    after: Place | Run | None = None,
    say: Callable[[str], None] = print,
    **settings: Unpack[Settings],
) -> Run:
    """Make the kits, and run in Flower simulation. Call it again to resume, with other settings too."""
    from fedcip import simulation

    simulation.simulate(
        configure(config, settings), Path(out), say, after=folder_of(after) if after else None
    )
    return Run(Path(out))


def amend(federation: Place | Run, config: Place | None = None, **settings: Unpack[Settings]) -> Path | None:
    """Change these settings, or all to those of the file `config`. Returns the order, if one is needed."""
    from fedcip.owner import amendment
    from fedcip.provisioning import stored_config

    folder = folder_of(federation)
    base = config or stored_config(open_owner_kit(folder).folder)
    return amendment.amend(configure(base, settings), folder).order


def finish(federation: Place | Run, *, round: int | None = None) -> Path:
    """Order the run to end on its newest model, or on that of `round`."""
    from fedcip.owner import decisions

    return decisions.finish(folder_of(federation), None, round)


def proceed(federation: Place | Run) -> Path:
    """Order a run that has stopped for the owner to go on."""
    from fedcip.owner import decisions

    return decisions.proceed(folder_of(federation))


def reissue(client: str, *, federation: Place | Run, out: Place | None = None) -> Path:
    """Replace a member's lost kit, with its final copy. Returns the kit."""
    from fedcip.owner import membership

    return membership.reissue(folder_of(federation), None, client, Path(out) if out else None)[0]


def compare(
    config: Place | None = None,
    *,
    out: Place | Run | None = None,
    after: Place | Run | None = None,
    member: str | None = None,
    say: Callable[[str], None] = print,
    **settings: Unpack[Settings],
) -> "Comparison":
    """The federation beside plaintext FedAvg with the same draws, and beside `member` training alone.

    The run is kept in `out`, if that is given. One that is there already is used.
    """
    from fedcip import comparison

    folders = [folder_of(each) if each else None for each in (out, after)]
    return comparison.compare(configure(config, settings), folders[0], folders[1], member, say)


def load_model(kit: Place) -> "nn.Module":
    """A member's final copy, from its kit: on the CPU, in evaluation mode."""
    from fedcip_client import predicting

    return predicting.load_model(open_kit(ClientSecrets, Path(kit)))


def predict(kit: Place, data: Any, *, encoding: str | None = None) -> "DataFrame":
    """A member's final copy on raw samples: a path, a data frame, an array or a list of texts."""
    from fedcip_client import predicting

    return predicting.predict(open_kit(ClientSecrets, Path(kit)), data, encoding)


def trace(
    *suspects: Place,
    federation: Place | Run | Sequence[Place | Run],
    handover: Place | Sequence[Place] | None = None,
    bound: float = DEFAULT_BOUND,
) -> Report:
    """Tell whether the suspects come from these federations or their relatives, and who leaked them."""
    from fedcip_tracer.audit import audit
    from fedcip_tracer.evidence import open_scope

    if not suspects or not federation:
        raise InputError("Give at least one suspect, and at least one federation.")
    return audit(open_scope(_folders(federation), _folders(handover or ())), map(Path, suspects), bound)


def probe(
    suspect: "Place | Endpoint | Callable[[Any], Any]",
    *,
    federation: Place | Run,
    data: Any = None,
    encode: Callable[[Any], Any] | None = None,
    labels: Sequence[str] = (),
    queries: int = DEFAULT_QUERIES,
    out: Place | None = None,
    handover: Place | Sequence[Place] | None = None,
    bound: float = DEFAULT_BOUND,
    say: Callable[[str], None] = print,
) -> ProbeReport:
    """Tell from a suspect's predictions whose final copy it is. The report's one leak is the transcript.

    The suspect is a URL, an Endpoint, a function, an ONNX file, or a sheet from `write_probes`. It sees
    probes made from `data`, which only a federation on a public data set can leave out.
    """
    from fedcip.probing import run

    places = folder_of(federation), _folders(handover or ())
    options = run.Options(*places, data, encode, labels, queries, bound, say)
    return run.probe(suspect, Path(out) if out else None, options)


def write_probes(
    out: Place,
    *,
    federation: Place | Run,
    data: Any = None,
    encode: Callable[[Any], Any] | None = None,
    queries: int = DEFAULT_QUERIES,
    handover: Place | Sequence[Place] | None = None,
    say: Callable[[str], None] = print,
) -> Path:
    """For an app with no API: write probes as files. Returns the sheet to fill in and give to `probe`."""
    from fedcip.probing import run

    places = folder_of(federation), _folders(handover or ())
    return run.write_probes(Path(out), run.Options(*places, data, encode, (), queries, DEFAULT_BOUND, say))


def folder_of(place: Place | Run) -> Path:
    return place.folder if isinstance(place, Run) else Path(place)


def _folders(places: Place | Run | Sequence[Place | Run]) -> list[Path]:
    return [folder_of(each) for each in ([places] if isinstance(places, str | PathLike | Run) else places)]


def configure(base: Place | Config | None, settings: Settings) -> Config:
    from fedcip.references import reference, refuse_while_imported  # Imports torch.

    refuse_while_imported()
    known, folders = Config().model_dump(), list[str]()
    base = load_config(Path(base)) if isinstance(base, str | PathLike) else base
    tables: dict[str, Any] = base.model_dump(mode="json", exclude_unset=True) if base else {}
    for name, value in settings.items():
        key = name.replace("_", "-")
        if callable(value):
            value, folder = reference(name, value)
            folders.append(str(folder))
        elif isinstance(value, PathLike):
            value = fspath(value)
        table = next((table for table in known if key in known[table]), "task")
        tables.setdefault(table, {})[key] = list(value) if isinstance(value, tuple) else value
    task = tables.setdefault("task", {})
    task["import-path"] = list(dict.fromkeys([*task.get("import-path", []), *folders]))
    return anchored_config(parse_settings(Config, tables, "the call"), Path.cwd())
