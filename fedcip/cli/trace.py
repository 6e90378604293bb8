"""The command that audits suspects."""

from pathlib import Path
from typing import Annotated

import typer

from fedcip.cli.options import AsJson, Bound, FederationFolder, Handover
from fedcip.cli.status import NO_EVIDENCE

app = typer.Typer()


@app.command()
def trace(
    models: Annotated[list[Path], typer.Argument(metavar="MODEL...", help="The suspects.")],
    federation: FederationFolder,
    handover: Handover = None,
    bound: Bound = 1e-6,
    as_json: AsJson = False,
) -> None:
    """Tell whether leaked models are this federation's, and who leaked them.

    Exit status: 0 evidence found, 1 none found, 2 bad input, 3 a fault in FedCIP.
    """
    from fedcip_tracer.audit import audit
    from fedcip_tracer.evidence import open_evidence
    from fedcip_tracer.wording import as_text

    report = audit(open_evidence(federation, handover), models, bound)
    typer.echo(report.model_dump_json(indent=2) if as_json else as_text(report))
    if report.verdict == "no-evidence":
        raise typer.Exit(NO_EVIDENCE)
