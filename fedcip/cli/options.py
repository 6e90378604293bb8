"""Arguments that several commands share."""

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
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
