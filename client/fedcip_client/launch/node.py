"""A member's node. It stands in for `flower-supernode`, which runs any code that it is sent.

This node fetches no app, installs nothing, knows no other kind of task, listens on no port and uploads no
log. All that it sends are heartbeats and the installed ClientApp's replies.
"""

import contextlib
import logging
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import httpx
from flwr.app import Message, MessageType

from fedcip_client.launch.worker import Worker, WorkerEndedError
from fedcip_common.config.loading import load_settings, parse_settings
from fedcip_common.config.models import LocalSettings, anchored, split_address
from fedcip_common.errors import InputError
from fedcip_common.files import locked
from fedcip_common.flower.fleet import DROPPED, Fleet, Session, is_login
from fedcip_common.kit import kits, liveness
from fedcip_common.kit.credentials import Contact, read_contact
from fedcip_common.kit.kits import FINAL_FILE, LOCAL_FILE, ClientKit, ClientSecrets, open_kit
from fedcip_common.protocol.wire import FAREWELL

RETRY_SECONDS = 2
MARGIN_SECONDS = 10
DOING = {MessageType.QUERY: "Joining", MessageType.TRAIN: "Training", MessageType.EVALUATE: "Final copy"}

logger = logging.getLogger(__name__)


def run_client(folder: Path, server: str | None, changes: Mapping[str, object]) -> None:
    """Take part until the run is over. `changes` are settings of `client.toml`, which keeps them."""
    kit = open_kit(ClientSecrets, folder.resolve())
    contact = read_contact(kit.folder)
    split_address(address := server or contact.server)
    with (
        locked(kit.folder, f"Another client is running on the kit {folder}."),
        tempfile.TemporaryDirectory(prefix="fedcip-") as blank,
        contextlib.closing(Worker(kit.folder, Path(blank))) as worker,
    ):
        before = load_settings(LocalSettings, kit.folder / LOCAL_FILE)
        settings = changed_settings(before, changes, contact)
        samples, device = worker.prepare(anchored(settings, kit.folder))
        if settings != before:
            kits.write_local_settings(kit.folder, settings)
        part = f"share {share.index + 1} of {share.of} of " if (share := settings.share) else ""
        logger.info(
            f"{kit.secrets.name} trains on {samples:,} samples: {part}{settings.loaders or settings.dataset}."
        )
        logger.info(f"Its device is {device}.")
        try:
            _Node(kit, contact, address, worker).run()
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
    if "dataset" in changes or Path(settings.dataset).name != contact.shared_data:
        table.pop("share", None)
    if "dataset" in changes and settings.loaders:
        table["data-dir"] = table["dataset"]
    return parse_settings(LocalSettings, table, "the command line")


class _Node:
    def __init__(self, kit: ClientKit, contact: Contact, address: str, worker: Worker) -> None:
        self._folder, self._address, self._worker = kit.folder, address, worker
        self._fleet = Fleet(contact, address)
        self._patience = contact.offline_after + MARGIN_SECONDS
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
            except httpx.HTTPError as error:
                problem, refused = self._explain(error)
            except DROPPED:
                problem = "The server dropped a message that was on its way."
            except WorkerEndedError as error:
                problem = str(error)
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
            message = session.receive()
            if message is None:
                time.sleep(self._poll_seconds)
            elif message.metadata.message_type == FAREWELL:
                return
            elif message.metadata.message_type in DOING:
                self._answer(session, message)
            del message

    def _answer(self, session: Session, message: Message) -> None:
        started, metadata = time.monotonic(), message.metadata
        logger.info(f"{DOING[metadata.message_type]}.")

        def is_in_time() -> bool:
            return time.monotonic() < started + metadata.ttl

        try:
            reply = self._worker.respond(message, lambda: is_in_time() and not session.ended.is_set())
        except WorkerEndedError:
            if is_in_time():
                raise
            logger.info(f"Gave up: the server waits for {metadata.ttl:g} s at most.")
            return
        worked = time.monotonic()
        session.send(reply)
        logger.info(f"Replied: {worked - started:.1f} s of work, {time.monotonic() - worked:.1f} s to send.")

    def _explain(self, error: httpx.HTTPError) -> tuple[str, bool]:
        """What went wrong, and whether it is a refusal, which waiting long will not cure."""
        server = f"The server at {self._address}"
        if not isinstance(error, httpx.HTTPStatusError):
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                return f"{server} has no valid certificate of this federation.", True
            return f"{server} cannot be reached ({str(error).rstrip('.') or 'no answer'}).", False
        if error.response.is_server_error:
            return f"{server} is not ready.", False
        if not is_login(error.request):
            return f"{server} ended the session.", False
        if error.response.status_code == httpx.codes.UNAUTHORIZED:
            return f"{server} rejects this node's signature. Check this host's clock.", True
        return (
            f"{server} does not admit this node: it is not enrolled, is revoked, or is online already.",
            True,
        )
