"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="The federation's settings, in TOML.")]
Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder for the kits.")]
FederationFolder = Annotated[
    Path, typer.Option("--federation", metavar="DIR", help="The folder that init made, or the owner's kit.")
]
Handover = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR", help="The server's ledger and checkpoints, if they are not in the federation's folder."
    ),
]
Bound = Annotated[float, typer.Option(help="The largest chance of a false finding that the audit may take.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
