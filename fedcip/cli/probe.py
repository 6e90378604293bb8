"""The command that names a leaker from a suspect's predictions."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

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
    url: Annotated[str | None, Option("--url", metavar="URL", help="A suspect behind an HTTP API.")] = None,
    model: Annotated[
        str | None, Option(metavar="FILE", help="A suspect in an ONNX file, or package.module:function.")
    ] = None,
    data: Annotated[
        str | None,
        Option(
            metavar="PATH",
            help="A few hundred inputs that the suspect may see. They need no labels. "
            "[default: the federation's data set, if it is a public one]",
        ),
    ] = None,
    write: Annotated[
        Path | None, Option(metavar="DIR", help="For an app with no API: write probes there, as files.")
    ] = None,
    answers: Annotated[
        Path | None, Option(metavar="SHEET", help="The sheet from --write, with its answers filled in.")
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
    if sum(map(bool, (url, model, write, answers))) != 1:
        raise typer.BadParameter("give just one of --url, --model, --write and --answers.")
    from pydantic import TypeAdapter

    from fedcip.probing import run
    from fedcip_common.endpoint import Endpoint

    sys.path.append(str(Path.cwd()))
    try:
        names = TypeAdapter(list[str]).validate_json(labels.read_bytes()) if labels else []
    except ValueError:
        raise InputError(f"{labels} must be a JSON list of strings, one for each output.") from None
    say = partial(typer.echo, err=True)
    options = run.Options(federation, handovers or (), data, encode, names, queries, bound, say)
    if write:
        run.write_probes(write, options)
    elif answers:
        announce(run.read_answers(answers, out, options), as_json, page)
    else:
        announce(run.probe(Endpoint(url, **endpoint) if url else model, out, options), as_json, page)
