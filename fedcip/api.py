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
from fedcip_common.kit.kits import FINAL_FILE, client_folders
from fedcip_common.kit.progress import Metrics, read_metrics
from fedcip_tracer.report.schema import Report

if TYPE_CHECKING:
    from torch import nn

    from fedcip.comparison import Comparison
    from fedcip_client.hooks import EvaluateFunction, LoadersFunction, OptimizerFunction, TrainFunction
    from fedcip_common.endpoint import Endpoint

__all__ = [
    "Report",
    "Run",
    "Settings",
    "check",
    "compare",
    "init",
    "probe",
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
    fingerprint: bool
    bits: int
    alpha: float
    beta: float
    keep_received: bool
    server: str
    offline_after: float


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

    def final_copy(self, client: str) -> Path:
        """A plain state dict in safetensors."""
        if client not in self.clients:
            raise InputError(f"There is no client {client!r} in {self.folder}.")
        return self.folder / "clients" / client / FINAL_FILE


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
    """Make the kits, and run in Flower simulation. Call it again to resume."""
    from fedcip import simulation

    simulation.simulate(
        configure(config, settings), Path(out), say, after=folder_of(after) if after else None
    )
    return Run(Path(out))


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
    samples: Any,
    encode: Callable[[Any], Any] | None = None,
    labels: Sequence[str] = (),
    queries: int = DEFAULT_QUERIES,
    out: Place | None = None,
    handover: Place | Sequence[Place] | None = None,
    bound: float = DEFAULT_BOUND,
    say: Callable[[str], None] = print,
) -> Report:
    """Tell from a suspect's predictions whose final copy it is. The report's one leak is the transcript.

    The suspect is a URL, an Endpoint, a function, an ONNX file, or a sheet from `write_probes`.
    """
    from fedcip.probing import run

    places = folder_of(federation), _folders(handover or ())
    options = run.Options(*places, samples, encode, labels, queries, bound, say)
    return run.probe(suspect, Path(out) if out else None, options)


def write_probes(
    out: Place,
    *,
    federation: Place | Run,
    samples: Any,
    encode: Callable[[Any], Any] | None = None,
    queries: int = DEFAULT_QUERIES,
    handover: Place | Sequence[Place] | None = None,
    say: Callable[[str], None] = print,
) -> Path:
    """For an app with no API: write probes as files. Returns the sheet to fill in and give to `probe`."""
    from fedcip.probing import run

    places = folder_of(federation), _folders(handover or ())
    return run.write_probes(Path(out), run.Options(*places, samples, encode, (), queries, DEFAULT_BOUND, say))


def folder_of(place: Place | Run) -> Path:
    return place.folder if isinstance(place, Run) else Path(place)


def _folders(places: Place | Run | Sequence[Place | Run]) -> list[Path]:
    return [folder_of(each) for each in ([places] if isinstance(places, str | PathLike | Run) else places)]


def configure(path: Place | None, settings: Settings) -> Config:
    from fedcip.references import reference, refuse_while_imported  # Imports torch.

    refuse_while_imported()
    known, folders = Config().model_dump(), list[str]()
    tables: dict[str, Any] = (
        load_config(Path(path)).model_dump(mode="json", exclude_unset=True) if path else {}
    )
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
