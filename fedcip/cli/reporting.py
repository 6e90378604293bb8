"""How the commands that give a verdict show it, and how they reach a running tracer."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedcip.cli.options import sharing
from fedcip.cli.status import BAD_INPUT, NO_EVIDENCE
from fedcip_common.files import refuse_existing

if TYPE_CHECKING:
    from fedcip_tracer.case import JudgedCase
    from fedcip_tracer.report.schema import Report


def _in_a_folder(path: Path) -> Path:
    if not path.absolute().parent.is_dir():
        raise typer.BadParameter(f"there is no folder {path.parent}.")
    return path


def _page(path: Path | None) -> Path | None:
    """The ending keeps a slip of the hand from overwriting a suspect."""
    if path and (path.suffix.lower() not in (".html", ".htm") or path.is_dir()):
        raise typer.BadParameter(f"{path} should be a file whose name ends in .html.")
    return path and _in_a_folder(path)


def _new(path: Path) -> Path:
    refuse_existing(path)
    return _in_a_folder(path)


Suspects = Annotated[list[Path], typer.Argument(metavar="MODEL...", help="The suspects.")]
ReportFile = Annotated[
    Path | None,
    typer.Option("--report", metavar="FILE.html", callback=_page, help="Also write the report as one page."),
]
NewFile = Annotated[Path, typer.Option("--out", metavar="FILE", callback=_new, help="The file to write.")]
Url = Annotated[
    str, typer.Option("--url", metavar="URL", envvar="FEDCIP_TRACER_URL", help="A running tracer.")
]
TokenFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The tracer's token, in place of FEDCIP_TRACER_TOKEN.")
]
Authority = Annotated[
    Path | None,
    typer.Option(
        "--ca",
        metavar="FILE",
        exists=True,
        dir_okay=False,
        help="Who signed the tracer's certificate, in PEM.",
    ),
]


def _client(url: Url, token_file: TokenFile = None, authority: Authority = None) -> object:
    from fedcip_tracer.service.client import TracerClient

    return TracerClient(url, token_file, authority)


on_tracer = sharing(_client)
"""Gives a command the options that reach a running tracer, and its client as the first argument."""


def announce(report: Report, as_json: bool, page: Path | None, case: JudgedCase | None = None) -> None:
    """Prints first, so that a page that cannot be written costs no verdict."""
    from fedcip_tracer.report.text import as_text

    typer.echo((case or report).model_dump_json(indent=2) if as_json else as_text(report))
    if page:
        from fedcip_tracer.report.html import write_report

        write_report(page, report, case)
    if report.verdict == "no-evidence":
        raise typer.Exit(NO_EVIDENCE)
    if report.verdict == "not-examined":
        raise typer.Exit(BAD_INPUT)
