"""The commands with which the owner follows a deployed run, changes its members and takes its results."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from fedcip.cli.options import AsJson, FederationFolder, FederationFolders, Handover, Handovers

app = typer.Typer()

Name = Annotated[str, Argument(metavar="NAME", help="The member's name.")]
NewKit = Annotated[
    Path | None, Option(metavar="DIR", help="The new kit, if not clients/NAME in the federation's folder.")
]
Source = Annotated[
    Path, Argument(metavar="PATH", help="The server's kit, a hand-over, or the folder that init made.")
]


@app.command()
def status(
    source: Source,
    as_json: AsJson = False,
    report: Annotated[
        Path | None, Option(metavar="FILE", help="Write a page with curves and participation.")
    ] = None,
    tensorboard: Annotated[
        Path | None, Option(metavar="DIR", help="Write the curves for TensorBoard.")
    ] = None,
) -> None:
    """Show the round, the cycle, who is online and the metrics."""
    from fedcip_common.kit.handover import find_handovers, unpacked
    from fedcip_server.launch.status import status_of

    with unpacked(find_handovers(source)[0]) as folder:
        found = status_of(folder)
        if report or tensorboard:
            from fedcip.overview.writing import write_page, write_tensorboard

            for write, path in ((write_page, report), (write_tensorboard, tensorboard)):
                if path:
                    write(folder, path)
    typer.echo(found.model_dump_json(indent=2) if as_json else found.describe())


@app.command()
def handover(
    source: Source,
    out: Annotated[Path, Option(metavar="PATH", help="A folder, or one file if it ends in .zip.")],
) -> None:
    """Copy what an audit needs from the server, running or not. Run it again to bring the copy up to date."""
    from fedcip_common.kit.handover import find_handovers, hand_over

    ledger = hand_over(find_handovers(source)[0], out)
    state = "closed" if ledger.history.closing else "still open"
    typer.echo(f"{out} holds the ledger of {ledger.history.done} rounds, which is {state}.")


@app.command()
def backup(
    federations: FederationFolders,
    out: Annotated[Path, Option(metavar="DIR", help="The backup. Give it as --federation to use it.")],
    handovers: Handovers = None,
) -> None:
    """Copy all that an audit needs, and check it. Run it again to bring the copy up to date."""
    from fedcip.owner.backup import back_up

    for evidence in back_up(federations, handovers or (), out).federations:
        history = evidence.ledger.history
        state = "closed" if history.closing else "still open, so back up again when the run has ended"
        typer.echo(f"{evidence.name or 'The federation'}: {history.done} rounds. The ledger is {state}.")
    typer.echo(
        f"{out} holds all that an audit needs. It holds the owner's keys too, so keep it as safe as they are."
    )


@app.command()
def enrol(
    name: Name,
    federation: FederationFolder,
    out: NewKit = None,
    handover: Handover = None,
) -> None:
    """Make a kit for a new member, and order the server to admit it."""
    from fedcip.owner.membership import enrol

    out, order = enrol(federation, handover, name, out)
    typer.echo(f"The kit of {name} is {out}. It opens the model: send it safely, once the order is accepted.")
    announce_order(order)


@app.command()
def revoke(name: Name, federation: FederationFolder, handover: Handover = None) -> None:
    """Order the server to send a member nothing more. What it has leaked can still be traced."""
    from fedcip.owner.membership import revoke
    from fedcip_common.config.schedule import MIN_UPLOADS

    order, remaining = revoke(federation, handover, name)
    announce_order(order)
    if remaining < MIN_UPLOADS:
        typer.echo(f"{remaining} members remain, and a round needs {MIN_UPLOADS}: enrol another, or finish.")


@app.command()
def reissue(
    name: Name,
    federation: FederationFolder,
    out: NewKit = None,
    handover: Handover = None,
) -> None:
    """Replace a member's lost kit, with the final copy that it was sent. The old kit is shut out."""
    from fedcip.owner.membership import reissue
    from fedcip_common.kit.kits import FINAL_FILE

    out, order = reissue(federation, handover, name, out)
    if (out / FINAL_FILE).exists():
        typer.echo(f"{out / FINAL_FILE} is the final copy of {name}. A leak of it would name that member.")
    if order:
        typer.echo(f"The new kit of {name} is {out}. It opens the model: send it safely.")
        announce_order(order)


@app.command()
def export(
    federation: FederationFolder,
    out: Annotated[Path, Option(metavar="FILE", help="A safetensors file.")],
    handover: Handover = None,
) -> None:
    """Decrypt the owner's copy of the model. It has no fingerprint, so a leak of it names nobody."""
    from fedcip.owner.export import export

    number = export(federation, handover, out)
    typer.echo(f"{out} holds checkpoint {number}.")


def announce_order(path: Path) -> None:
    typer.echo(
        f"The signed order is {path}. The server finds it by itself in its own kit, or in a hand-over that "
        "it keeps current. Otherwise send it to the server's operator, for `fedcip server obey`."
    )
