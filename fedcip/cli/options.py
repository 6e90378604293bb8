"""Arguments that several commands share."""

from annotationlib import Format
from collections.abc import Callable
from functools import update_wrapper
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated

import typer

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="The federation's settings, in TOML.")]
Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder for the kits.")]
FederationFolder = Annotated[
    Path, typer.Option("--federation", metavar="DIR", help="The folder that init made, or the owner's kit.")
]
_HANDOVER = "The server's hand-over, as a folder or a zip file, if it is not in the federation's folder."
Handover = Annotated[Path | None, typer.Option(metavar="PATH", help=_HANDOVER)]
Handovers = Annotated[list[Path] | None, typer.Option("--handover", metavar="PATH", help=_HANDOVER)]
FEDERATIONS = typer.Option(
    "--federation",
    metavar="DIR",
    help="The folder that init made, or the owner's kit. Repeat it for several.",
)
FederationFolders = Annotated[list[Path], FEDERATIONS]
After = Annotated[
    Path | None,
    typer.Option(metavar="OLD", help="Start from the final model of the federation in this folder."),
]
Bound = Annotated[float, typer.Option(help="The largest chance of a false finding that the audit may take.")]
Encoder = Annotated[
    str | None,
    typer.Option(metavar="MODULE:FUNCTION", help="From samples to the model's input, such as a tokeniser."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]

Command = Callable[..., None]


def sharing(make: Callable[..., object]) -> Callable[[Command], Command]:
    """A decorator that gives a command the options of `make`, and its result as the first argument."""
    shared = signature(make).parameters

    def decorate(command: Command) -> Command:
        def joined(**options: object) -> None:
            first = make(**{name: options.pop(name) for name in shared})
            command(first, **options)

        _, *both = (
            *signature(command, annotation_format=Format.FORWARDREF).parameters.values(),
            *shared.values(),
        )
        update_wrapper(joined, command, ("__name__", "__doc__"))
        vars(joined)["__signature__"] = Signature([each.replace(kind=each.KEYWORD_ONLY) for each in both])
        return joined

    return decorate
