"""A member's node. It stands in for `flower-supernode`, which runs any code that it is sent.

This node fetches no app, installs nothing, knows no other kind of task, listens on no port and uploads no
log. All that it sends are heartbeats and the installed ClientApp's replies.
"""

import logging
import time
from collections.abc import Mapping
from pathlib import Path

import httpx
from flwr.app import Message, MessageType

from fedcip_client.bookmark import advance
from fedcip_client.launch.connection import explain, fleet_of
from fedcip_client.launch.worker import Worker, WorkerEndedError, working
from fedcip_client.requests import servers_request
from fedcip_client.settings import local_settings
from fedcip_common.config.loading import load_settings, parse_settings
from fedcip_common.config.models import LocalSettings, split_address
from fedcip_common.errors import InputError
from fedcip_common.files import locked
from fedcip_common.flower.fleet import DROPPED, Fleet, Session
from fedcip_common.flower.messages import failure
from fedcip_common.kit import kits, liveness
from fedcip_common.kit.credentials import Contact, read_contact
from fedcip_common.kit.kits import FINAL_FILE, LOCAL_FILE, ClientKit, ClientSecrets, open_kit
from fedcip_common.protocol.messages import Farewell, ModelRequest, Request
from fedcip_common.protocol.parcels import Parcels

RETRY_SECONDS = 2
MARGIN_SECONDS = 10
DOING = {MessageType.QUERY: "Joining", MessageType.TRAIN: "Training", MessageType.EVALUATE: "Final copy"}

logger = logging.getLogger(__name__)


def run_client(folder: Path, server: str | None, changes: Mapping[str, object]) -> None:
    """Take part until the run is over. `changes` are settings of `client.toml`, which keeps them."""
    kit = open_kit(ClientSecrets, folder.resolve())
    contact = read_contact(kit.folder)
    split_address(address := server or contact.server)
    with locked(kit.folder, f"Another client is running on the kit {folder}."), working(kit.folder) as worker:
        before = load_settings(LocalSettings, kit.folder / LOCAL_FILE)
        held = changed_settings(before, changes, contact)
        settings = local_settings(kit, held)
        fleet = fleet_of(contact, address, settings, kit.folder)
        worker.check_model(settings)
        data, device = worker.check_data(settings), worker.check_device(settings)
        if held != before:
            kits.write_local_settings(kit.folder, held)
        logger.info(f"{kit.secrets.name} trains on {data}.")
        logger.info(f"Its device is {device}.")
        try:
            _Node(kit, fleet, address, worker, contact.offline_after).run()
        finally:
            liveness.stop(kit.folder)
    if not (kit.folder / FINAL_FILE).exists():
        raise InputError("The run is over, and no final copy was kept. The server sends it when restarted.")
    logger.info(f"The run is over. The final copy is {folder / FINAL_FILE}.")


def changed_settings(
    settings: LocalSettings, changes: Mapping[str, object], contact: Contact
) -> LocalSettings:
    """A share is of the data that the owner dealt out. A member's own data is used whole."""
    table = settings.model_dump(exclude_none=True) | dict(changes)
    if "dataset" in changes or Path(settings.dataset).name not in ("", contact.shared_data):
        table.pop("share", None)
    if "dataset" in changes and settings.loaders:
        table["data-dir"] = table["dataset"]
    return parse_settings(LocalSettings, table, "the command line")


class _Node:
    def __init__(
        self, kit: ClientKit, fleet: Fleet, address: str, worker: Worker, offline_after: float
    ) -> None:
        self._kit, self._folder, self._parcels = kit, kit.folder, Parcels.of(kit.folder)
        self._fleet, self._address, self._worker = fleet, address, worker
        self._patience = offline_after + MARGIN_SECONDS
        # Each poll costs the SuperLink a transaction, so a large federation polls less often.
        self._poll_seconds = min(max(0.5, len(kit.terms.federation.clients) / 25), 10)

    def run(self) -> None:
        trouble, since = "", time.monotonic()
        while True:
            refused = False
            try:
                with self._fleet.session(lambda: liveness.beat(self._folder)) as session:
                    logger.info(f"Connected to {self._address}.")
                    trouble = ""
                    self._serve(session)
                    return
            except (httpx.HTTPError, ValueError) as error:
                problem, refused = explain(error, self._address)
            except DROPPED:
                problem = "The server dropped a message that was on its way."
            except WorkerEndedError as error:
                problem = str(error)
            finally:
                self._parcels.clear()
            if problem != trouble:
                trouble, since = problem, time.monotonic()
                logger.info(f"{problem} Trying again.")
            if time.monotonic() > since + self._patience:
                if (self._folder / FINAL_FILE).exists():
                    return
                if refused:
                    raise InputError(problem)
            time.sleep(RETRY_SECONDS)

    def _serve(self, session: Session) -> None:
        """Returns when the server says that the run is over."""
        while True:
            if (message := session.receive()) is None:
                time.sleep(self._poll_seconds)
                continue
            try:
                request = servers_request(self._kit, message)
            except ValueError as error:
                logger.info(f"Refused a message that is not the server's: {str(error).splitlines()[0]}.")
                session.send(failure(message, "bad-setup"))
                continue
            if not isinstance(request, Farewell):
                self._answer(session, message, request)
                self._parcels.clear()
            elif advance(self._kit, request.bookmark):
                return

    def _answer(self, session: Session, message: Message, request: Request) -> None:
        asked, metadata = time.monotonic(), message.metadata
        if isinstance(request, ModelRequest):
            session.download(request.nonce, self._parcels.delivery(request.nonce), request.size)
        started = time.monotonic()
        logger.info(f"{DOING[metadata.message_type]}.")

        def is_in_time() -> bool:
            return time.monotonic() < asked + metadata.ttl

        try:
            reply = self._worker.respond(message, lambda: is_in_time() and not session.ended.is_set())
        except WorkerEndedError:
            if is_in_time():
                raise
            logger.info(f"Gave up: the server waits for {metadata.ttl:g} s at most.")
            return
        worked = time.monotonic()
        if (upload := self._parcels.upload(request.nonce)).exists():
            session.upload(request.nonce, upload)
        session.send(reply)
        logger.info(f"Replied: {worked - started:.1f} s of work, {time.monotonic() - worked:.1f} s to send.")
