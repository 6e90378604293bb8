"""The command that names a leaker from a suspect's predictions."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from fedcip.cli.endpoints import with_endpoint
from fedcip.cli.options import AsJson, Bound, Encoder, FederationFolder, Handovers
from fedcip.cli.reporting import ReportFile, announce
from fedcip_common.bound import DEFAULT_BOUND, DEFAULT_QUERIES
from fedcip_common.errors import InputError

app = typer.Typer()


@app.command()
@with_endpoint
def probe(
    endpoint: dict[str, Any],
    federation: FederationFolder,
    samples: Annotated[
        str,
        Option(metavar="PATH", help="A few hundred inputs that the suspect may see. They need no labels."),
    ],
    suspect: Annotated[
        str | None, Argument(help="A URL, an ONNX file, package.module:function, or a sheet of answers.")
    ] = None,
    write: Annotated[
        Path | None, Option(metavar="DIR", help="For an app with no API: write probes there, as files.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="For the record. [default: in the federation's probes/]")
    ] = None,
    queries: Annotated[int, Option(help="The most inputs that the suspect is sent.")] = DEFAULT_QUERIES,
    encode: Encoder = None,
    labels: Annotated[
        Path | None, Option(metavar="FILE", help="A JSON list of the outputs' names, such as a vocabulary.")
    ] = None,
    handovers: Handovers = None,
    bound: Bound = DEFAULT_BOUND,
    as_json: AsJson = False,
    page: ReportFile = None,
) -> None:
    """Tell from a suspect's predictions whose final copy it is. Run it again to resume.

    Exit status: 0 named, 1 no evidence, 2 bad input or a failed query, 3 a fault in FedCIP.
    """
    if bool(suspect) == bool(write):
        raise typer.BadParameter("give either a suspect, or --write DIR.")
    from pydantic import TypeAdapter

    from fedcip.probing import run
    from fedcip_common.endpoint import Endpoint

    sys.path.append(str(Path.cwd()))
    try:
        names = TypeAdapter(list[str]).validate_json(labels.read_bytes()) if labels else []
    except ValueError:
        raise InputError(f"{labels} must be a JSON list of strings, one for each output.") from None
    say = partial(typer.echo, err=True)
    options = run.Options(federation, handovers or (), samples, encode, names, queries, bound, say)
    if write:
        run.write_probes(write, options)
    else:
        asked = Endpoint(str(suspect), **endpoint) if "://" in str(suspect) else suspect
        announce(run.probe(asked, out, options), as_json, page)
