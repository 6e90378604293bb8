"""The commands that run a federation on separate hosts. Those of the server import no torch."""

import signal
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from fedcip.cli.options import ConfigFile, sharing
from fedcip_common.errors import InputError
from fedcip_common.logs import show_logs

server = typer.Typer(help="Run the server of a deployed federation.", no_args_is_help=True)
client = typer.Typer(help="Run a member of a deployed federation.", no_args_is_help=True)
compose = typer.Typer(help="Run a whole federation in containers.", no_args_is_help=True)
app = typer.Typer()
app.add_typer(server, name="server")
app.add_typer(client, name="client")
app.add_typer(compose, name="compose")

Kit = Annotated[Path, Argument(metavar="KIT", help="This host's kit.")]
Server = Annotated[
    str | None, Option(metavar="HOST:PORT", help="The server's address, if not the one in the kit.")
]


@server.command("start")
def start_server(
    kit: Kit,
    listen: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Where to listen, if not on every interface at the kit's port."),
    ] = None,
    behind_proxy: Annotated[
        int | None,
        Option(
            metavar="PORT",
            min=1,
            max=2**16 - 1,
            help="The proxy runs elsewhere. Open the SuperLink itself at this port, which only the proxy "
            "may be able to reach.",
        ),
    ] = None,
    handover: Annotated[
        Path | None, Option(metavar="DIR", help="Keep a hand-over current here, and obey orders left in it.")
    ] = None,
    hold: Annotated[
        bool, Option("--hold", help="If the run stops, wait for an order and do not exit.")
    ] = False,
) -> None:
    """Start the proxy, the SuperLink and the run, or resume it. Ends when the run does."""
    from fedcip_server.launch.launcher import ServerOptions, run_server

    if listen and behind_proxy:
        raise typer.BadParameter("--listen is for the proxy, and --behind-proxy starts none.")
    _start_daemon()
    run_server(kit, ServerOptions(listen, behind_proxy, handover, hold))


@server.command()
def obey(kit: Kit, orders: Annotated[list[Path], Argument(metavar="ORDER...")]) -> None:
    """Check the owner's signature on orders, and pass them to the server, running or not."""
    from fedcip_common.kit.kits import ServerSecrets, open_kit
    from fedcip_server.recovery import accept_order

    for order in orders:
        accept_order(open_kit(ServerSecrets, kit), order)
        typer.echo(f"Accepted {order}.")


@server.command("proxy-config")
def proxy_config(kit: Kit, out: Annotated[Path, Option(metavar="FILE", help="Caddy's JSON.")]) -> None:
    """Write the configuration for a Caddy that runs elsewhere. It holds the server's TLS key."""
    from fedcip_server.launch.proxy import write_proxy_config

    write_proxy_config(kit, out)


def _client_settings(
    data: Annotated[
        str | None, Option(metavar="PATH", help="This member's own data, all of which is used.")
    ] = None,
    data_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Where mnist, fashion-mnist or cifar10 lies on this host.")
    ] = None,
    import_path: Annotated[
        list[Path] | None, Option(metavar="DIR", help="Where the model's module lies on this host.")
    ] = None,
    device: Annotated[str | None, Option(help="auto, cpu, cuda or cuda:N.")] = None,
    proxy_ca: Annotated[
        Path | None, Option(metavar="FILE", help="Trust a proxy that inspects TLS, by its CA in PEM.")
    ] = None,
) -> dict[str, object]:
    from fedcip_common.config.models import BUILT_IN_DATA

    changes = {
        "dataset": data and (data if data in BUILT_IN_DATA else str(Path(data).resolve())),
        "data-dir": data_dir and str(data_dir.resolve()),
        "import-path": [str(folder.resolve()) for folder in import_path or []],
        "device": device,
        "proxy-ca": proxy_ca and str(proxy_ca.resolve()),
    }
    return {key: value for key, value in changes.items() if value}


@client.command("start")
@sharing(_client_settings)
def start_client(changes: dict[str, object], kit: Kit, server: Server = None) -> None:
    """Join the federation, and train until the run ends. All options but --server stay in client.toml."""
    from fedcip_client.launch.node import run_client

    _start_daemon()
    run_client(kit, server, changes)


@client.command("check")
@sharing(_client_settings)
def check_client(changes: dict[str, object], kit: Kit, server: Server = None) -> None:
    """Try this member's connection, device, model and data, and say what to mend."""
    from fedcip_client.launch.check import check_client

    faulty = []
    for part, is_sound, text in check_client(kit, server, changes):
        typer.echo(f"{'ok' if is_sound else 'MEND':<5} {part:<7} {text}")
        faulty += [] if is_sound else [part.lower()]
    if faulty:
        raise InputError(f"This member is not ready: see {', '.join(faulty)}.")


@compose.command()
def write(
    config: ConfigFile,
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the two files.")],
    source: Annotated[
        Path, Option(metavar="DIR", help="FedCIP's source, from which the images are built.")
    ] = Path(),
    shared: Annotated[
        list[Path] | None,
        Option(
            "--with",
            metavar="PATH",
            help="A file or folder beside the model's code that every member may read.",
        ),
    ] = None,
    packages: Annotated[
        list[str] | None,
        Option(
            "--package", metavar="NAME", help="One more for pip to install in the images, such as timm>=1."
        ),
    ] = None,
    torch_index: Annotated[
        str | None, Option(metavar="URL", help="Where the GPU image gets torch, if not from PyPI.")
    ] = None,
) -> None:
    """Write compose.yaml and compose.gpu.yaml, with a container for each of the config's clients."""
    from fedcip.compose.files import write_compose_files
    from fedcip_common.config.models import load_config

    write_compose_files(load_config(config), out, source, shared or (), packages or (), torch_index)
    typer.echo(f"To provision, train and serve the tracer, run `docker compose up` in {out.resolve()}.")


@compose.command()
def provision(
    settings: Annotated[str, Option(envvar="FEDCIP_CONFIG", metavar="TOML", help="The config's text.")],
    federation: Annotated[Path, Option(metavar="DIR", help="The owner's volume.")],
    volumes: Annotated[Path, Option(metavar="DIR", help="Where the other kits' volumes are mounted.")],
    user: Annotated[int, Option(metavar="UID", help="Whom the other containers run as.")],
) -> None:
    """The compose file's first step: make the kits, and move each to a volume of its own."""
    from fedcip.compose.volumes import provision_volumes

    provision_volumes(settings, federation, volumes, user)
    typer.echo("Each kit is in its own volume.")


def _start_daemon() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    show_logs()
