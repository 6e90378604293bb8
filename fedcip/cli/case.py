"""The commands that work on a running tracer's cases."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedcip.cli.options import AsJson, Bound
from fedcip.cli.reporting import NewFile, ReportFile, Suspects, announce, on_tracer
from fedcip_common.bound import DEFAULT_BOUND
from fedcip_common.files import write_durably

if TYPE_CHECKING:
    from fedcip_tracer.case import JudgedCase
    from fedcip_tracer.service.client import TracerClient

SHA256_DIGITS = 64

app = typer.Typer(help="Gather leaks in cases, on a running tracer.", no_args_is_help=True)

Number = Annotated[int, typer.Argument(metavar="CASE", help="The case's number.")]


def _announce(case: JudgedCase, as_json: bool, page: Path | None = None) -> None:
    if not as_json:
        typer.echo(f"Case {case.id}: {case.title}")
        for file in case.files:
            for event in file.events:
                note = f": {' '.join(event.note.split())}" if event.note else ""
                what = f"{event.name} {event.kind} by {event.auditor}{note}"
                typer.echo(f"  {event.time:%Y-%m-%d}  {file.sha256[:16]}  {what}")
        typer.echo()
    announce(case.report, as_json, page, case)


@app.command("open")
@on_tracer
def open_case(tracer: TracerClient, title: str, bound: Bound = DEFAULT_BOUND) -> None:
    """Open a case, and print its number."""
    typer.echo(tracer.open_case(title, bound).id)


@app.command("list")
@on_tracer
def list_cases(tracer: TracerClient) -> None:
    """List the cases, newest first."""
    for case in tracer.cases():
        verdict = case.verdict or "not yet judged"
        typer.echo(
            f"{case.id:>4}  {case.opened:%Y-%m-%d}  files: {case.files:<3}  {verdict:<14}  {case.title}"
            + " (closed)" * case.closed
        )


@app.command()
@on_tracer
def show(tracer: TracerClient, number: Number, as_json: AsJson = False, page: ReportFile = None) -> None:
    """Show a case's record and verdict. The exit status is that of `trace`."""
    _announce(tracer.case(number), as_json, page)


@app.command()
@on_tracer
def add(
    tracer: TracerClient,
    number: Number,
    models: Suspects,
    note: Annotated[str, typer.Option(help="Where the files were found.")] = "",
    as_json: AsJson = False,
) -> None:
    """Add leaked files to a case, and show it."""
    _announce(tracer.add(number, models, note), as_json)


@app.command()
@on_tracer
def withdraw(
    tracer: TracerClient,
    number: Number,
    sha256: Annotated[str, typer.Argument(help="The file's SHA-256, or enough of its start.")],
    note: Annotated[str, typer.Option(help="Why the file should not count.")] = "",
    as_json: AsJson = False,
) -> None:
    """Stop a file from counting, and show the case. The file stays in the record."""
    if len(sha256 := sha256.lower()) < SHA256_DIGITS:
        found = [file.sha256 for file in tracer.case(number).files if file.sha256.startswith(sha256)]
        if len(found) != 1:
            raise typer.BadParameter(f"{len(found)} files of case {number} have a SHA-256 that starts so.")
        sha256 = found[0]
    _announce(tracer.withdraw(number, sha256, note), as_json)


@app.command()
@on_tracer
def rename(tracer: TracerClient, number: Number, title: str) -> None:
    """Give a case another title. Its record keeps the former one."""
    tracer.change(number, title=title)


@app.command()
@on_tracer
def close(tracer: TracerClient, number: Number) -> None:
    """Close a case to further files and withdrawals."""
    tracer.change(number, closed=True)


@app.command()
@on_tracer
def reopen(tracer: TracerClient, number: Number) -> None:
    """Open a closed case again."""
    tracer.change(number, closed=False)


@app.command()
@on_tracer
def bundle(tracer: TracerClient, number: Number, out: NewFile) -> None:
    """Download a case's signed evidence bundle, a zip archive."""
    write_durably(out, tracer.bundle(number))
