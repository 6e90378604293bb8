"""The commands that run the tracer as a service, look after it, and check its evidence."""

import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedcip.cli.options import AsJson, Encoder, FederationFolders, Handovers
from fedcip.cli.reporting import NewFile, Suspects, on_tracer
from fedcip_common.logs import show_logs

if TYPE_CHECKING:
    from fedcip_tracer.service.client import TracerClient

NOT_CONFIRMED = 1

app = typer.Typer(help="Run the tracer as a service, and check its evidence.", no_args_is_help=True)

Bundle = Annotated[Path, typer.Argument(metavar="BUNDLE", help="A case's evidence bundle.")]
Pem = Annotated[Path | None, typer.Option(metavar="FILE", exists=True, dir_okay=False, help="In PEM.")]


@app.command()
def serve(
    federations: FederationFolders,
    handovers: Handovers = None,
    store: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Where cases are kept. By default, `tracer` in the first federation's folder."
        ),
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8700,
    tls_cert: Pem = None,
    tls_key: Pem = None,
    workers: Annotated[int, typer.Option(min=1, help="How many files are examined at once.")] = 2,
    upload_mib: Annotated[int, typer.Option(min=1, max=8192, help="The most MiB in one upload.")] = 8192,
) -> None:
    """Serve audits and cases, to a browser and as JSON.

    The token is FEDCIP_TRACER_TOKEN, or else the file `token` that the first start makes in the store.
    """
    from fedcip_tracer.service.run import Listening, serve

    show_logs(with_time=False)
    listening = Listening(host, port, tls_cert, tls_key)
    store = store or federations[0] / "tracer"
    serve(federations, handovers or (), store, listening, workers, upload_mib << 20)


@app.command()
@on_tracer
def ledger(
    tracer: TracerClient,
    newer: Annotated[
        Path | None, typer.Option("--bring-in", metavar="PATH", help="A hand-over that extends the one held.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show which ledger a running tracer holds, or bring in a newer one."""
    ledgers = [tracer.bring_in(newer)] if newer else tracer.ledgers()
    if as_json:
        typer.echo(ledgers[0].model_dump_json(indent=2))
        return
    for held in ledgers:
        label, state = (
            f"Ledger of {held.name}" if held.name else "Ledger",
            "closed" if held.closed else "open",
        )
        typer.echo(f"{label}: {held.entries:,} records, {state}, head {held.head.hex()}")
        typer.echo(f"Opening commitment: {held.commitment.hex()}")
        for line in held.news:
            typer.echo(line)
        if not held.has_owners_copy:
            typer.echo(
                "There is no owner's copy of this ledger's last model. Bring it in with its checkpoints."
            )
        if held.problem:
            typer.echo(f"The tracer's hand-over folder was not brought in. {held.problem}")


@app.command()
@on_tracer
def log(
    tracer: TracerClient,
    limit: Annotated[int, typer.Option(min=1, max=10_000, help="How many of the newest entries.")] = 50,
    case: Annotated[int | None, typer.Option(help="Only what concerns this case.")] = None,
    text: Annotated[str, typer.Option(help="Only entries with this name, file or reason.")] = "",
) -> None:
    """Show who did what on a running tracer."""
    for entry in reversed(tracer.log(limit, case=case, text=text)):
        who = f"{entry.auditor or '(not let in)'}" + f" at {entry.address}" * bool(entry.address)
        typer.echo(f"{entry.time:%Y-%m-%d %H:%M:%S} UTC  {who}  {entry.action}")
        for line in entry.detail.splitlines():
            typer.echo(f"    {line}")


@app.command()
def disclose(
    bundle: Bundle, federations: FederationFolders, out: NewFile, handovers: Handovers = None
) -> None:
    """Write the secrets that an arbiter needs to check a bundle."""
    from fedcip_tracer.bundle.archive import read_bundle
    from fedcip_tracer.bundle.disclosure import write_disclosure

    write_disclosure(out, read_bundle(bundle), federations, handovers or ())
    typer.echo(
        f"{out} holds the audit secret and a model with no fingerprint. Whoever has it can forge or erase "
        "any member's marks and fingerprints, so give it to the arbiter alone."
    )


@app.command()
def verify(
    bundle: Bundle,
    models: Suspects,
    disclosure: Annotated[Path, typer.Option(metavar="FILE", help="What `disclose` wrote.")],
    commitments: Annotated[
        list[str],
        typer.Option(
            "--commitment",
            metavar="HEX",
            help="The commitment that was published before training. Repeat it for each federation.",
        ),
    ],
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="As task.model. With it, transcripts are worked through anew."),
    ] = None,
    encode: Encoder = None,
    as_json: AsJson = False,
) -> None:
    """Check a bundle as an arbiter, by repeating its audit.

    Exit status: 0 confirmed, 1 the audit comes out otherwise, 2 something is edited or missing, 3 a fault.
    """
    from fedcip_tracer.bundle.arbiter import as_text, verify

    replay = None
    if model:
        from fedcip.probing.prober import replayed

        sys.path.append(str(Path.cwd()))
        replay = partial(replayed, model, encode)
    ruling = verify(bundle, models, disclosure, commitments, replay)
    typer.echo(ruling.model_dump_json(indent=2) if as_json else as_text(ruling))
    if not ruling.confirmed:
        raise typer.Exit(NOT_CONFIRMED)
