"""The command that audits suspects."""

from pathlib import Path
from typing import Annotated

import typer

from fedcip.cli.options import FEDERATIONS, AsJson, Bound, Handovers
from fedcip.cli.reporting import Authority, ReportFile, Suspects, TokenFile, announce
from fedcip_common.bound import DEFAULT_BOUND

app = typer.Typer()


@app.command()
def trace(
    models: Suspects,
    federations: Annotated[list[Path] | None, FEDERATIONS] = None,
    handovers: Handovers = None,
    bound: Bound = DEFAULT_BOUND,
    as_json: AsJson = False,
    page: ReportFile = None,
    url: Annotated[
        str | None, typer.Option("--url", metavar="URL", help="A running tracer, in place of --federation.")
    ] = None,
    token_file: TokenFile = None,
    authority: Authority = None,
) -> None:
    """Tell whether leaked models are this federation's, and who leaked them.

    Exit status: 0 evidence found, 1 none found, 2 bad input or not examined, 3 a fault in FedCIP.
    """
    if federations and not url:
        from fedcip_tracer.audit import audit
        from fedcip_tracer.evidence import open_scope

        report = audit(open_scope(federations, handovers or ()), models, bound)
    elif url and not (federations or handovers):
        from fedcip_tracer.service.client import TracerClient

        report = TracerClient(url, token_file, authority).audit(models, bound)
    else:
        raise typer.BadParameter("give either --federation DIR, or the --url of a running tracer.")
    announce(report, as_json, page)
