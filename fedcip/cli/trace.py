"""The command that audits suspects."""

from pathlib import Path
from typing import Annotated

import typer

from fedcip.cli.options import AsJson, Bound, Handover
from fedcip.cli.reporting import Authority, ReportFile, Suspects, TokenFile, announce

app = typer.Typer()


@app.command()
def trace(
    models: Suspects,
    federation: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The folder that init made, or the owner's kit.")
    ] = None,
    handover: Handover = None,
    bound: Bound = 1e-6,
    as_json: AsJson = False,
    page: ReportFile = None,
    url: Annotated[
        str | None, typer.Option("--url", metavar="URL", help="A running tracer, in place of --federation.")
    ] = None,
    token_file: TokenFile = None,
    authority: Authority = None,
) -> None:
    """Tell whether leaked models are this federation's, and who leaked them.

    Exit status: 0 evidence found, 1 none found, 2 bad input, 3 a fault in FedCIP.
    """
    if federation and not url:
        from fedcip_tracer.audit import audit
        from fedcip_tracer.evidence import open_evidence

        report = audit(open_evidence(federation, handover), models, bound)
    elif url and not (federation or handover):
        from fedcip_tracer.service.client import Remote

        report = Remote(url, token_file, authority).audit(models, bound)
    else:
        raise typer.BadParameter("give either --federation DIR, or the --url of a running tracer.")
    announce(report, as_json, page)
