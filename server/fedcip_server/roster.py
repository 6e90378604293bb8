"""Which member is behind which node. A node proves it by signing a challenge with the member's key."""

import time
from collections.abc import Callable

from flwr.app import MessageType
from flwr.serverapp import Grid

from fedcip_common.kit.terms import Terms
from fedcip_common.ledger.file import LedgerWriter
from fedcip_common.ledger.records import Fault, Joined
from fedcip_common.protocol.messages import Joining, JoinRequest
from fedcip_server.messaging import Messenger, Polling, new_nonce
from fedcip_server.recovery import compare

ASK_AGAIN_SECONDS = 20


class Roster:
    def __init__(self, terms: Terms, ledger: LedgerWriter, messenger: Messenger, polling: Polling) -> None:
        self._terms, self._ledger, self._messenger, self._polling = terms, ledger, messenger, polling
        self._names: dict[int, str] = {}
        self._asked: dict[str, int] = {}
        self._not_before: dict[int, float] = {}
        self.online: dict[str, int] = {}
        """The node of each active member that can be reached."""
        self.unfit: dict[str, Fault] = {}
        """Members who answered that they cannot take part."""

    @property
    def _timeout(self) -> float:
        return self._terms.steering(self._ledger.history).join_timeout

    def forget(self, name: str) -> None:
        """Its node must prove itself again."""
        self._names = {node: each for node, each in self._names.items() if each != name}

    def wait(self, grid: Grid, ready: Callable[[], bool], report: Callable[[], None]) -> None:
        """Return when `ready`, or after the timeout. `report` is called while the wait is noticeable."""
        start = reported = time.monotonic()
        while True:
            self.refresh(grid)
            now = time.monotonic()
            if ready() or now > start + self._timeout:
                return
            if now > reported + ASK_AGAIN_SECONDS:
                report()
                reported = now
            time.sleep(self._polling.poll_seconds)

    def missing(self, names: list[str]) -> dict[str, Fault]:
        return {name: self.unfit.get(name, "absent") for name in names if name not in self.online}

    def refresh(self, grid: Grid) -> None:
        """Challenge new nodes and collect answers, without waiting for any."""
        live = set(grid.get_node_ids())
        # A node that comes back is asked again, since it may have other data.
        self._names = {node: name for node, name in self._names.items() if node in live}
        self._not_before = {node: when for node, when in self._not_before.items() if node in live}
        for node in sorted(live - self._names.keys() - set(self._asked.values())):
            if time.monotonic() >= self._not_before.get(node, 0):
                request = JoinRequest(nonce=new_nonce())
                message = self._messenger.write(node, MessageType.QUERY, request, self._timeout)
                if identifier := self._messenger.send(grid, message):
                    self._asked[identifier] = node
        if self._asked:
            self._collect(grid)
        revoked = self._ledger.history.revoked
        self.online = {
            name: node for node, name in self._names.items() if node in live and name not in revoked
        }

    def _collect(self, grid: Grid) -> None:
        history, news = self._ledger.history, []
        for reply in grid.pull_messages(list(self._asked)):
            del self._asked[reply.metadata.reply_to_message_id]
            opened = self._messenger.open(reply)
            if opened.bookmark:
                compare(self._ledger, opened.bookmark, opened.client or "a former member")
            if opened.client and isinstance(opened.answer, Joining):
                self._names[opened.node] = opened.client
                self.unfit.pop(opened.client, None)
                joined = Joined(
                    client=opened.client, samples=opened.answer.samples, triggers=opened.answer.triggers
                )
                if joined != history.joined.get(joined.client) and joined.client not in history.revoked:
                    news.append(joined)
            else:
                self._not_before[opened.node] = time.monotonic() + ASK_AGAIN_SECONDS
                if opened.client and isinstance(opened.answer, str):
                    self.unfit[opened.client] = opened.answer
        if not history.closing:
            self._ledger.append(news)
