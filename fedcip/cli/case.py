"""The commands that work on a running tracer's cases."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedcip.cli.options import AsJson, Bound
from fedcip.cli.reporting import Authority, NewFile, ReportFile, Suspects, TokenFile, Url, announce
from fedcip_common.bound import DEFAULT_BOUND

if TYPE_CHECKING:
    from fedcip_tracer.case import JudgedCase
    from fedcip_tracer.service.client import TracerClient

SHA256_DIGITS = 64

app = typer.Typer(help="Gather leaks in cases, on a running tracer.", no_args_is_help=True)

Number = Annotated[int, typer.Argument(metavar="CASE", help="The case's number.")]


def _remote(url: str, token_file: Path | None, authority: Path | None) -> "TracerClient":
    from fedcip_tracer.service.client import TracerClient

    return TracerClient(url, token_file, authority)


def _announce(case: "JudgedCase", as_json: bool, page: Path | None = None) -> None:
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
def open_case(
    title: str,
    url: Url,
    bound: Bound = DEFAULT_BOUND,
    token_file: TokenFile = None,
    authority: Authority = None,
) -> None:
    """Open a case, and print its number."""
    typer.echo(_remote(url, token_file, authority).open_case(title, bound).id)


@app.command("list")
def list_cases(url: Url, token_file: TokenFile = None, authority: Authority = None) -> None:
    """List the cases, newest first."""
    for case in _remote(url, token_file, authority).cases():
        verdict = case.verdict or "not yet judged"
        typer.echo(
            f"{case.id:>4}  {case.opened:%Y-%m-%d}  files: {case.files:<3}  {verdict:<14}  {case.title}"
        )


@app.command()
def show(
    number: Number,
    url: Url,
    as_json: AsJson = False,
    page: ReportFile = None,
    token_file: TokenFile = None,
    authority: Authority = None,
) -> None:
    """Show a case's record and verdict. The exit status is that of `trace`."""
    _announce(_remote(url, token_file, authority).case(number), as_json, page)


@app.command()
def add(
    number: Number,
    models: Suspects,
    url: Url,
    note: Annotated[str, typer.Option(help="Where the files were found.")] = "",
    as_json: AsJson = False,
    token_file: TokenFile = None,
    authority: Authority = None,
) -> None:
    """Add leaked files to a case, and show it."""
    _announce(_remote(url, token_file, authority).add(number, models, note), as_json)


@app.command()
def withdraw(
    number: Number,
    sha256: Annotated[str, typer.Argument(help="The file's SHA-256, or enough of its start.")],
    url: Url,
    note: Annotated[str, typer.Option(help="Why the file should not count.")] = "",
    as_json: AsJson = False,
    token_file: TokenFile = None,
    authority: Authority = None,
) -> None:
    """Stop a file from counting, and show the case. The file stays in the record."""
    remote = _remote(url, token_file, authority)
    if len(sha256 := sha256.lower()) < SHA256_DIGITS:
        found = [file.sha256 for file in remote.case(number).files if file.sha256.startswith(sha256)]
        if len(found) != 1:
            raise typer.BadParameter(f"{len(found)} files of case {number} have a SHA-256 that starts so.")
        sha256 = found[0]
    _announce(remote.withdraw(number, sha256, note), as_json)


@app.command()
def bundle(
    number: Number, url: Url, out: NewFile, token_file: TokenFile = None, authority: Authority = None
) -> None:
    """Download a case's signed evidence bundle, a zip archive."""
    from fedcip_common.files import write_durably

    write_durably(out, _remote(url, token_file, authority).bundle(number))
