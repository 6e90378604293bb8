"""Runs a federation in this process, with the real server and clients and no Flower engine: for tests.

with fedcip.testing.seeded(0):
    run = fedcip.init(folder, model=build, loaders=loaders, rounds=2)
    fedcip.testing.run(run)
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

from flwr.app import Message, MessageType
from flwr.serverapp import Grid

from fedcip.api import Place, Run, folder_of
from fedcip_client.app import app, node_context
from fedcip_common.crypto import signing
from fedcip_common.flower.messages import failure, pose_as_server_app, set_id
from fedcip_common.kit.kits import client_folders
from fedcip_common.protocol import wire
from fedcip_common.protocol.messages import TrainRequest
from fedcip_common.protocol.parcels import Parcels
from fedcip_common.randomness import seeded
from fedcip_server.app import serve
from fedcip_server.messaging import Polling

__all__ = ["LocalGrid", "round_of", "run", "seeded", "unreachable"]

PATIENCE = 60
"""Seconds. A server that would wait for less is never kept waiting, so that no reply can be late."""
Tamper = Callable[[str, Message, Callable[[Message], Message]], Message | None]
"""Given a member's name, a request and the member's own way to respond, it returns a reply or nothing."""


class LocalGrid(Grid):
    """A model's recipient answers only when it is asked for the second time, so the server has to wait."""

    def __init__(self, federation: Path, tamper: Tamper | None = None, offline: Collection[str] = ()) -> None:
        pose_as_server_app()
        self._federation, self._tamper, self._offline = federation, tamper, offline
        self._kits: dict[int, Path] = {}
        self._replies: dict[str, list[Message | None]] = {}
        self.sent = Counter[tuple[str, str]]()
        """How many messages each member has had, by name and type."""

    def get_node_ids(self) -> Iterable[int]:
        for folder in client_folders(self._federation):
            if folder not in self._kits.values():
                self._kits[100 + len(self._kits)] = folder
        return [node for node, folder in self._kits.items() if folder.name not in self._offline]

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return [self._deliver(message) for message in messages]

    def _deliver(self, message: Message) -> str:
        set_id(message, identifier := str(len(self._replies)))
        kit = self._kits[message.metadata.dst_node_id]

        def respond(request: Message) -> Message:
            return app(request, node_context(kit, Parcels.of(self._federation / "server")))

        self.sent[kit.name, message.metadata.message_type] += 1
        waits = message.metadata.message_type != MessageType.QUERY and message.metadata.ttl > PATIENCE
        reply = self._tamper(kit.name, message, respond) if self._tamper else respond(message)
        self._replies[identifier] = [reply, *[None] * waits]
        return identifier

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return [reply for each in message_ids if self._replies[each] and (reply := self._replies[each].pop())]

    def _unused(self, *arguments: Any, **options: Any) -> Any:
        raise NotImplementedError

    set_run = create_message = get_nodes = send_and_receive = _unused
    run = property(_unused)


def run(federation: Place | Run, tamper: Tamper | None = None, offline: Collection[str] = ()) -> LocalGrid:
    """Run or resume the federation that `fedcip.init` made, without the members who are `offline`."""
    folder = folder_of(federation)
    serve(folder / "server", grid := LocalGrid(folder, tamper, offline), Polling(poll_seconds=0.001))
    return grid


def round_of(request: Message) -> int | None:
    """None unless it asks for training."""
    if request.metadata.message_type != MessageType.TRAIN:
        return None
    return TrainRequest.model_validate_json(signing.unverified_body(wire.header_of(request.content))).round


def unreachable(request: Message) -> Message:
    """The reply of a node that has died."""
    return failure(request, "gone")
