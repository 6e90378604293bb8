"""The grid of a deployment, where members come and go and are not trusted.

Flower's own waits for an upload that has begun, for minutes if its sender has died. It waits for ever for a
node that has lost a message and come back. And it leaves the objects of an unanswered message in the
SuperLink. This one does none of that.
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from math import inf

from flwr.app import Message, Metadata
from flwr.proto.message_pb2 import ObjectTree, PullObjectRequest
from flwr.proto.runtime_pb2 import PullAppMessagesRequest, PushAppMessagesRequest
from flwr.serverapp import Grid
from flwr.supercore.inflatable import inflatable_protobuf_utils as calls
from flwr.supercore.inflatable.inflatable_utils import pull_and_inflate_object_from_tree
from flwr.superlink.grid import HttpGrid
from flwr.superlink.grid.inmemory_grid import InMemoryGrid

from fedcip_common.flower.messages import lost, push
from fedcip_common.protocol.wire import FAREWELL, pack

REPLIES_FRESH_SECONDS = 0.2
NODES_FRESH_SECONDS = 1
FAREWELL_SECONDS = 20


@dataclass
class _Sent:
    metadata: Metadata
    session: str | None
    """When its node last came online, as of the sending."""
    wanted_until: float
    reply: ObjectTree | None = None


class DeploymentGrid(HttpGrid):
    def __init__(self, grid: HttpGrid) -> None:
        super().__init__(grid._addr, grid._insecure, grid._cert, token=grid._token)
        self.set_run(grid.run)
        client, run = self._runtime_client, grid.run.run_id
        self._pull = calls.make_pull_object_fn_protobuf(client.PullObject, self.node, run)
        self._delete = calls.make_confirm_message_received_fn_protobuf(
            client.ConfirmMessageReceived, self.node, run
        )
        self._sent: dict[str, _Sent] = {}
        self._sessions: dict[int, str] = {}
        self._listed: dict[int, str] = {}
        self._nodes_seen = self._replies_seen = -inf

    def get_node_ids(self) -> Iterable[int]:
        """A node that has come back since the last call is left out once, so that its absence is seen."""
        before, self._listed = self._listed, self._online()
        return [node for node, session in self._listed.items() if before.get(node, session) == session]

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        self._sweep()
        identifiers, client = [], self._runtime_client
        for message in messages:
            metadata = message.metadata
            session = self._online().get(metadata.dst_node_id)
            taken = push(
                message,
                lambda **parts: client.PushMessages(PushAppMessagesRequest(**parts)),
                partial(calls.make_push_object_fn_protobuf, client.PushObject, self.node, self.run.run_id),
            )
            identifiers.append(identifier := str(taken.message_ids[0]))  # Empty, if it was not taken.
            if identifier:
                self._sent[identifier] = _Sent(metadata, session, time.monotonic() + metadata.ttl)
        return identifiers

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        online = self._online()  # First, so that a reply which was sent before its node left is not missed.
        self._look_for_replies()
        replies = [reply for each in message_ids if (reply := self._reply_to(each, online))]
        if any(reply.has_error() for reply in replies):
            self._nodes_seen = -inf  # Or the next round would be sent to a node that is gone.
        return replies

    def dismiss(self, notice: bytes) -> None:
        """Tell the nodes that the run is over, and give them time to leave."""
        self.push_messages(Message(pack(notice), node, FAREWELL) for node in self._online())
        deadline = time.monotonic() + FAREWELL_SECONDS
        while self._online() and time.monotonic() < deadline:
            time.sleep(REPLIES_FRESH_SECONDS)

    def _online(self) -> dict[int, str]:
        if time.monotonic() > self._nodes_seen + NODES_FRESH_SECONDS:
            self._sessions = {node.node_id: node.last_activated_at for node in self.get_nodes()}
            self._nodes_seen, self._replies_seen = time.monotonic(), -inf
        return self._sessions

    def _look_for_replies(self) -> None:
        """The SuperLink names a reply as soon as its upload begins, and names it only once."""
        unanswered = [identifier for identifier, sent in self._sent.items() if sent.reply is None]
        if unanswered and time.monotonic() > self._replies_seen + REPLIES_FRESH_SECONDS:
            found = self._runtime_client.PullMessages(PullAppMessagesRequest(message_ids=unanswered))
            self._replies_seen = time.monotonic()
            for head, tree in zip(found.messages_list, found.message_object_trees, strict=True):
                if sent := self._sent.get(head.metadata.reply_to_message_id):
                    sent.reply = tree
                else:
                    self._delete(tree.object_id)

    def _reply_to(self, identifier: str, online: dict[int, str]) -> Message | None:
        sent = self._sent.get(identifier)
        if sent is None:
            return lost(identifier)
        if sent.reply and self._is_whole(sent.reply):
            reply = self._read(sent.reply)
            self._forget(identifier)
            return reply if reply and reply.metadata.reply_to_message_id == identifier else lost(identifier)
        if sent.session is None or online.get(sent.metadata.dst_node_id) != sent.session:
            self._delete(identifier)
            sent.wanted_until = -inf
            return lost(identifier)
        return None

    def _is_whole(self, tree: ObjectTree) -> bool:
        """A node uploads the root last. If the root is gone, there is nothing to wait for."""
        request = PullObjectRequest(node=self.node, run_id=self.run.run_id, object_id=tree.object_id)
        root = self._runtime_client.PullObject(request)
        return root.object_available or not root.object_found

    def _read(self, tree: ObjectTree) -> Message | None:
        try:
            return pull_and_inflate_object_from_tree(
                tree, self._pull, lambda _: None, return_type=Message, max_tries_per_object=1
            )
        except Exception:  # A member chose these bytes, and Flower's parsers may raise anything.
            return None

    def _sweep(self) -> None:
        """Free what nobody will ask for. In the end the SuperLink answers every message, if with an error."""
        self._look_for_replies()
        for identifier, sent in list(self._sent.items()):
            if sent.reply and time.monotonic() > sent.wanted_until:
                self._forget(identifier)

    def _forget(self, identifier: str) -> None:
        reply = self._sent.pop(identifier).reply
        for root in (identifier, *([reply.object_id] if reply else [])):
            self._delete(root)


def is_simulated(grid: Grid) -> bool:
    return isinstance(grid, InMemoryGrid)


def deployed(grid: Grid) -> DeploymentGrid | None:
    """Our own, in place of the one with which Flower starts a deployed ServerApp."""
    return DeploymentGrid(grid) if isinstance(grid, HttpGrid) else None
