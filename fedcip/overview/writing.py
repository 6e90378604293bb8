"""Writes the page and the TensorBoard files, from the server's kit or a hand-over."""

import io
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedcip.overview.figures import Axis, curves, participation
from fedcip_common.errors import InputError
from fedcip_common.files import write_durably
from fedcip_common.kit.handover import ledger_in, terms_in
from fedcip_common.kit.progress import describe_figure, read_metrics
from fedcip_server.launch.status import status_of

EVENTS_FILE = "events.out.tfevents.fedcip"
MOST_MEMBERS = 200


def write_page(source: Path, path: Path) -> None:
    """It needs no script and no other file."""
    history, terms = ledger_in(source).history, terms_in(source)
    before, amendments = terms.steering(), []
    for each in history.amendments:
        first = min(
            (number for number, held in history.amendment_of.items() if held.number >= each.number),
            default=None,
        )
        amendments.append((first, each.settings.changes_from(before)))
        before = each.settings
    templates = Environment(
        loader=PackageLoader("fedcip.overview"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    page = templates.get_template("run.html").render(
        status=status_of(source),
        curves=curves(read_metrics(source), history),
        members=participation(history),
        most_members=MOST_MEMBERS,
        amendments=amendments,
        around=Axis.around,
        describe_figure=describe_figure,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_durably(path, page.encode())


def write_tensorboard(source: Path, folder: Path) -> None:
    """In one file, which a later call replaces."""
    try:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary
        from tensorboard.summary.writer.record_writer import RecordWriter
    except ImportError:
        raise InputError("TensorBoard files need its package: pip install tensorboard") from None
    writer = RecordWriter(content := io.BytesIO())
    writer.write(Event(file_version="brain.Event:2").SerializeToString())
    points = curves(read_metrics(source), ledger_in(source).history)
    for step, tag, value in sorted(
        (step, tag, value) for tag, curve in points.items() for step, value in curve.items()
    ):
        summary = Summary(value=[Summary.Value(tag=tag, simple_value=value)])
        writer.write(Event(step=step, summary=summary).SerializeToString())
    folder.mkdir(parents=True, exist_ok=True)
    write_durably(folder / EVENTS_FILE, content.getvalue())
