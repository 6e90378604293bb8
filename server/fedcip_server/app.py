"""The ServerApp, for simulation and deployment alike."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Context, Message
from flwr.serverapp import Grid, ServerApp

from fedcip_common.config.models import ServerSettings
from fedcip_common.config.steering import RoundConfig
from fedcip_common.crypto import signing
from fedcip_common.errors import InputError, RunStoppedError
from fedcip_common.flower.environment import KIT_VARIABLE
from fedcip_common.flower.grid import deployed, is_simulated
from fedcip_common.kit.bookmarks import bookmark_of, sign_bookmark
from fedcip_common.kit.code import CODE_FOLDER, code_path
from fedcip_common.kit.kits import ServerKit, ServerSecrets, open_kit
from fedcip_common.kit.paths import paths_in
from fedcip_common.logs import show_logs
from fedcip_common.protocol.messages import Farewell
from fedcip_common.references import extend_import_path, resolve
from fedcip_server.kit import read_server_settings, reporting_errors
from fedcip_server.messaging import Polling, new_nonce
from fedcip_server.refusals import plain_config
from fedcip_server.strategy import EncryptedFedAvg

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    folder = Path(os.environ.get(KIT_VARIABLE) or Path(str(context.run_config["federation"]), "server"))
    show_logs(with_time=not is_simulated(grid))
    if own := deployed(grid):
        with contextlib.suppress(RunStoppedError):  # The status file has it, and the launcher reports it.
            serve(folder, own)
            own.dismiss(_farewell(open_kit(ServerSecrets, folder)))
    else:
        serve(folder, grid)


def serve(folder: Path, grid: Grid, polling: Polling | None = None) -> None:
    """Run the federation to its end. However that ends, the kit's status file says how."""
    with reporting_errors(folder):
        if is_simulated(grid):
            _require_simulated_nodes(open_kit(ServerSecrets, folder), grid)
        if (settings := read_server_settings(folder)).strategy:
            kit = open_kit(ServerSecrets, folder.resolve())
            owners = paths_in(kit.folder.parent, kit.folder, kit.secrets.terms).import_path
            pins = kit.terms.code if (kit.folder / CODE_FOLDER).exists() else {}
            folders = [*settings.import_path, *owners, *code_path(kit.folder, pins)]
            settings = settings.model_copy(update={"import_path": folders})
        strategy = strategy_class(settings, folder)(folder, polling)
    strategy.start(grid)


def _farewell(kit: ServerKit) -> bytes:
    key = kit.secrets.signing_key
    bookmark = sign_bookmark(key, bookmark_of(kit.read_ledger(kit.folder), kit.terms))
    return signing.sign(key, "request", Farewell(nonce=new_nonce(), bookmark=bookmark))


def strategy_class(settings: ServerSettings, folder: Path) -> type[EncryptedFedAvg]:
    """A subclass's module may lie in `folder`."""
    if not settings.strategy:
        return EncryptedFedAvg
    extend_import_path(str(folder / each) for each in (".", *settings.import_path))
    found = resolve("server.strategy", settings.strategy)
    if not (isinstance(found, type) and issubclass(found, EncryptedFedAvg)):
        raise InputError(
            f"server.strategy: {settings.strategy} is no subclass of fedcip.EncryptedFedAvg. Flower's own "
            "strategies need weights in plaintext."
        )
    return found


def first_config(settings: ServerSettings) -> RoundConfig:
    """What the strategy would tell members in the first round, as far as that can be told without a run."""
    found = dict(settings.train_config)

    class Listener(EncryptedFedAvg):
        def configure_train(
            self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
        ) -> Iterator[Message]:
            found.update(plain_config(config))
            return iter(())

    joined = type("Trial", (strategy_class(settings, Path.cwd()), Listener), {})
    with contextlib.suppress(Exception):  # It is the user's code, and may need the grid.
        list(joined(".", None).configure_train(1, ArrayRecord(), ConfigRecord(dict[str, Any](found)), None))
    return found


def _require_simulated_nodes(kit: ServerKit, grid: Grid) -> None:
    """Simulated nodes appear at once or never, so a wrong number is not worth the usual wait."""
    needed, deadline = len(kit.terms.federation.clients), time.monotonic() + 20
    while (nodes := len(list(grid.get_node_ids()))) < needed:
        if time.monotonic() > deadline:
            raise InputError(
                f"Flower simulates {nodes} nodes, and the federation has {needed} clients. "
                f"Add --federation-config 'num-supernodes={needed}' to `flwr run`."
            )
        time.sleep(0.05)
