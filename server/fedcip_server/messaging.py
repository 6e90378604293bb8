"""Carries requests to nodes and checks what comes back. No reply is trusted until it is opened here."""

import os
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from flwr.app import Message
from flwr.serverapp import Grid

from fedcip_common.crypto import keys, signing
from fedcip_common.flower.grid import is_simulated
from fedcip_common.kit.bookmarks import Bookmark, read_bookmark
from fedcip_common.ledger.history import History
from fedcip_common.ledger.records import Fault
from fedcip_common.protocol import wire
from fedcip_common.protocol.messages import Confirmation, Failure, Joining, Reply, Request, Upload

LARGEST_HEADER = 2**22
"""A bookmark may list every member."""


@dataclass(frozen=True)
class Polling:
    """How a grid is best used."""

    poll_seconds: float = 0.25
    in_flight: int | None = None
    """How many deliveries may await a reply. In a simulation, more would only fill the disk."""


def polling_for(grid: Grid) -> Polling:
    return Polling(0.01, 2 * len(os.sched_getaffinity(0)) + 2) if is_simulated(grid) else Polling()


@dataclass(frozen=True)
class VerifiedReply:
    node: int
    client: str | None
    """Who signed the reply, if any member did."""
    answer: Joining | Upload | Confirmation | Fault
    bookmark: Bookmark | None = None
    """It counts whoever shows it, since the server signed it."""


def new_nonce() -> bytes:
    return secrets.token_bytes(16)


class Messenger:
    def __init__(self, history: History, signing_key: bytes, polling: Polling) -> None:
        self._history, self._signing_key, self._polling = history, signing_key, polling
        self._nonces: dict[int, bytes] = {}
        self._sent: dict[str, tuple[int, bytes]] = {}

    def write(self, node: int, kind: str, request: Request, timeout: float) -> Message:
        self._nonces[node] = request.nonce
        header = signing.sign(self._signing_key, "request", request)
        return Message(wire.pack(header), node, kind, ttl=timeout)

    def send(self, grid: Grid, message: Message) -> str | None:
        """The message's id, or None if its node is gone."""
        node = message.metadata.dst_node_id
        identifier = next(iter(grid.push_messages([message])), None)
        if identifier:
            self._sent[identifier] = node, self._nonces[node]
        return identifier or None

    def exchange(
        self, grid: Grid, messages: Iterable[Message], meanwhile: Callable[[Grid], None] | None = None
    ) -> Iterator[Message]:
        """Send messages and yield replies, holding one at a time. A straggler's is never yielded.

        `meanwhile` is called while there is nothing to do but wait, and never before all are sent.
        """
        unsent, deadlines = iter(messages), dict[str, float]()
        while True:
            while len(deadlines) != self._polling.in_flight and (message := next(unsent, None)):
                if identifier := self.send(grid, message):
                    deadlines[identifier] = message.metadata.created_at + message.metadata.ttl
                del message
            if not deadlines:
                return
            waiting = len(deadlines)
            for identifier, deadline in list(deadlines.items()):
                replies = list(grid.pull_messages([identifier]))
                late = time.time() >= deadline  # By the SuperLink's clock, whose error is then a timeout.
                if replies or late:
                    del deadlines[identifier]
                if replies and not (late and replies[0].has_error()):
                    yield replies.pop()
            if len(deadlines) == waiting:
                if meanwhile and self._polling.in_flight is None:
                    meanwhile(grid)
                time.sleep(self._polling.poll_seconds)

    def open(self, message: Message) -> VerifiedReply:
        node, nonce = self._sent.pop(message.metadata.reply_to_message_id)  # An error comes from no node.
        if message.has_error():
            return VerifiedReply(node, None, "unreachable")
        try:
            header = wire.header_of(message.content)[:LARGEST_HEADER]
            reply = Reply.model_validate_json(signing.unverified_body(header))
        except ValueError:
            return VerifiedReply(node, None, "malformed")
        bookmark = self._own_bookmark(reply.bookmark) if reply.bookmark else None
        try:
            signing.verify(self._history.keys_of(reply.client).key, "reply", header)
        except KeyError, ValueError:
            return VerifiedReply(node, None, "forged", bookmark)
        if reply.nonce != nonce:
            return VerifiedReply(node, None, "replayed")
        answer = reply.answer.code if isinstance(reply.answer, Failure) else reply.answer
        return VerifiedReply(node, reply.client, answer, bookmark)

    def _own_bookmark(self, line: str) -> Bookmark | None:
        try:
            return read_bookmark(keys.public_key(self._signing_key), line.encode())
        except ValueError:
            return None
