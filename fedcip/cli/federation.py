"""The commands that make and run a federation."""

import shlex
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from fedcip.cli.options import After, AsJson, ConfigFile, FederationFolder, Handover, Out
from fedcip.cli.owner import announce_order

app = typer.Typer()


@app.command()
def demo(out: Out = Path("fedcip-demo")) -> None:
    """Train on built-in data, stage a leak and trace it."""
    from fedcip.demo import demo

    demo(out, typer.echo)


@app.command()
def check(config: ConfigFile, after: After = None) -> None:
    """Try the settings, the model and the data, and list every problem. Nothing is written."""
    from fedcip.api import check

    typer.echo(check(config, after=after))


@app.command()
def init(config: ConfigFile, out: Out, after: After = None) -> None:
    """Make the kits of the owner, the server and each client."""
    from fedcip.provisioning import provision
    from fedcip_common.config.models import load_config
    from fedcip_common.kit.kits import open_owner_kit

    settings = load_config(config)
    provision(settings, out, after)
    typer.echo(
        f"The kits of the owner, the server and {len(settings.federation.clients):,} clients are in {out}."
    )
    own = open_owner_kit(out).secrets
    typer.echo(f"Send every member this commitment before training: {own.commitment.hex()}")
    typer.echo(
        f"To simulate the federation: {shlex.join(['fedcip', 'simulate', str(config), '--out', str(out)])}"
    )


@app.command()
def simulate(
    config: ConfigFile,
    out: Out,
    after: After = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Show the server's and the clients' output.")
    ] = False,
) -> None:
    """Make the kits, and run in Flower simulation. Run it again to resume, with edited settings too."""
    from fedcip_common.config.models import load_config

    settings = load_config(config)
    from fedcip.simulation import simulate

    simulate(settings, out, typer.echo, verbose, after)
    typer.echo(f"Each member's final copy is {out / 'clients' / 'NAME' / 'model.safetensors'}.")


@app.command()
def compare(
    config: ConfigFile,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the run here, or use the one that is here.")
    ] = None,
    after: After = None,
    member: Annotated[
        str | None, typer.Option(metavar="NAME", help="Who trains alone. The first member if left out.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Set the federation beside plaintext FedAvg with the same draws, and beside one member alone."""
    from fedcip.api import compare

    result = compare(config, out=out, after=after, member=member, say=partial(typer.echo, err=True))
    typer.echo(result.model_dump_json(indent=2) if as_json else result.describe())


@app.command()
def amend(config: ConfigFile, federation: FederationFolder, handover: Handover = None) -> None:
    """Change a run's rounds, timeouts, fraction, training or evaluation to those in CONFIG."""
    from fedcip.owner.amendment import amend
    from fedcip_common.config.models import load_config

    amendment = amend(load_config(config), federation, handover)
    typer.echo(amendment.describe())
    if any(name.startswith(("task.", "server.", "training.device")) for name in amendment.changed):
        typer.echo("Paths, code and devices change only in the kits at hand. Other hosts edit their own.")
    if amendment.order:
        announce_order(amendment.order)


@app.command()
def finish(
    federation: FederationFolder,
    handover: Handover = None,
    number: Annotated[
        int | None,
        typer.Option("--round", metavar="N", help="End on this round's model, if the server still has it."),
    ] = None,
) -> None:
    """End training early, and have the final copies sent."""
    from fedcip.owner.decisions import finish

    announce_order(finish(federation, handover, number))


@app.command()
def proceed(federation: FederationFolder, handover: Handover = None) -> None:
    """Let a stopped run go on: after a collapse, a restore of the server's kit, or a false alarm."""
    from fedcip.owner.decisions import proceed

    announce_order(proceed(federation, handover))
