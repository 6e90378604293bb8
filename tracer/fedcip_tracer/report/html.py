"""A report as one HTML page that needs no script and no other file."""

from datetime import UTC, datetime
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedcip_common.files import write_durably
from fedcip_tracer.case import Case
from fedcip_tracer.report import figures, text
from fedcip_tracer.report.schema import Report

templates = Environment(
    loader=PackageLoader("fedcip_tracer.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
templates.globals.update(figures=figures, text=text)
templates.filters.update(
    count="{:,}".format,
    percent="{:.2%}".format,
    moment=lambda time: f"{time.astimezone(UTC):%Y-%m-%d %H:%M} UTC",
    plural=lambda number, noun: f"{number:,} {noun}{'' if number == 1 else 's'}",
)


def render_report(report: Report, case: Case | None = None) -> str:
    """A case adds its title, where each file was found, and the files that were withdrawn."""
    return templates.get_template("report.html").render(report=report, case=case, now=datetime.now(UTC))


def write_report(path: Path, report: Report, case: Case | None = None) -> None:
    # A file's name need not be UTF-8.
    write_durably(path, render_report(report, case).encode(errors="replace"))
