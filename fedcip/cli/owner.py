"""The commands with which the owner follows a deployed run, changes its members and takes its results."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from fedcip.cli.options import AsJson, FederationFolder, Handover
from fedcip_common.errors import InputError

app = typer.Typer()

Name = Annotated[str, Argument(metavar="NAME", help="The member's name.")]
Source = Annotated[
    Path, Argument(metavar="DIR", help="The server's kit, a hand-over, or the folder that init made.")
]


@app.command()
def status(source: Source, as_json: AsJson = False) -> None:
    """Show the round, the cycle, who is online and the accuracy."""
    from fedcip.deployment.status import standing

    found = standing(_ledger_folder(source))
    typer.echo(found.model_dump_json(indent=2) if as_json else found.describe())


@app.command()
def handover(source: Source, out: Annotated[Path, Option(metavar="DIR", help="The hand-over.")]) -> None:
    """Copy what an audit needs from the server, running or not. Run it again to bring the copy up to date."""
    from fedcip.deployment.handover import hand_over

    ledger = hand_over(_ledger_folder(source), out)
    state = "closed" if ledger.history.closing else "still open"
    typer.echo(f"{out} holds the ledger of {len(ledger.history.rounds)} rounds, which is {state}.")


@app.command()
def enrol(
    name: Name,
    federation: FederationFolder,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="The new kit, if not clients/NAME in the federation's folder."),
    ] = None,
    handover: Handover = None,
) -> None:
    """Make a kit for a new member, and order the server to admit it."""
    from fedcip.deployment.membership import enrol
    from fedcip_tracer.evidence import open_owner_kit

    owner = open_owner_kit(federation)
    out = out or owner.folder.resolve().parent / "clients" / name
    order = enrol(owner, handover or _handover_if_any(federation), name, out)
    typer.echo(f"The kit of {name} is {out}. It opens the model, so send it by a safe way.")
    announce_order(order)


@app.command()
def revoke(name: Name, federation: FederationFolder, handover: Handover = None) -> None:
    """Order the server to send a member nothing more. What it has leaked can still be traced."""
    from fedcip.deployment.membership import revoke
    from fedcip_common.schedule import MIN_UPLOADS
    from fedcip_tracer.evidence import open_owner_kit

    order, remaining = revoke(open_owner_kit(federation), handover or _handover_if_any(federation), name)
    announce_order(order)
    if remaining < MIN_UPLOADS:
        typer.echo(f"{remaining} members remain, and a round needs {MIN_UPLOADS}: enrol another, or finish.")


@app.command()
def export(
    federation: FederationFolder,
    out: Annotated[Path, Option(metavar="FILE", help="A safetensors file.")],
    handover: Handover = None,
) -> None:
    """Decrypt the owner's copy of the model. It has no fingerprint, so a leak of it names nobody."""
    from fedcip.deployment.export import export
    from fedcip_tracer.evidence import find_handover, open_owner_kit

    number = export(open_owner_kit(federation), handover or find_handover(federation), out)
    typer.echo(f"{out} holds checkpoint {number}.")


def announce_order(path: Path) -> None:
    typer.echo(
        f"The signed order is {path}. The server finds it by itself in its own kit, or in a hand-over that "
        "it keeps current. Otherwise send it to the server's operator, for `fedcip server obey`."
    )


def _ledger_folder(source: Path) -> Path:
    from fedcip_common.ledger import LEDGER_FILE

    if (source / LEDGER_FILE).exists():
        return source
    from fedcip_tracer.evidence import find_handover

    return find_handover(source)


def _handover_if_any(federation: Path) -> Path | None:
    try:
        return _ledger_folder(federation)
    except InputError:
        return None
