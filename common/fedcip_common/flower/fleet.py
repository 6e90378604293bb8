"""A node's session with the SuperLink's fleet API.

A message can be lost on the way in either direction. The node then ends its session and opens another, which
tells the server not to wait for a reply.
"""

import contextlib
import os
import ssl
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import httpx
from flwr.app import Message
from flwr.common.constant import HEARTBEAT_MAX_INTERVAL, HEARTBEAT_PATIENCE
from flwr.proto import fleet_pb2
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable import inflatable_protobuf_utils as calls
from flwr.supercore.inflatable import inflatable_utils as transfers
from flwr.supercore.primitives.asymmetric import bytes_to_private_key, public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedcip_common.ckks.ciphertext import Blob
from fedcip_common.errors import InputError
from fedcip_common.files import mapped
from fedcip_common.flower.environment import (
    FLEET_CALLS,
    FLEET_PATH,
    LARGEST_REQUEST,
    NONCE_HEADER,
    OFFSET_HEADER,
    PARCEL_PATH,
    no_proxy,
)
from fedcip_common.flower.messages import push, set_id
from fedcip_common.kit.credentials import Contact

PATIENCE_IN_TRANSFER = 10
"""A node that is moving a parcel stays online so many times as long without a heartbeat."""
SESSION_FILE = "session"


class WithdrawnError(Exception):
    """The server no longer waits for the reply."""


DROPPED = transfers.ObjectPullError, transfers.ObjectPushError, WithdrawnError
"""What a session raises if the server has dropped a message that was on its way."""


class Session:
    def __init__(
        self, client: FleetHttpClient, node: int, interval: float, on_beat: Callable[[], None]
    ) -> None:
        self._client, self.node = client, Node(node_id=node)
        self._interval, self._on_beat = interval, on_beat
        self._promised, self._beating = interval, threading.Lock()
        self.ended = threading.Event()

    def receive(self) -> Message | None:
        response = self._client.PullMessages(fleet_pb2.PullMessagesRequest(node=self.node))
        if not response.messages_list:
            return None
        run, tree = response.messages_list[0].metadata.run_id, response.message_object_trees[0]
        pull = partial(self._persist, self._client.PullObject)
        confirm = partial(self._persist, self._client.ConfirmMessageReceived)
        message = transfers.pull_and_inflate_object_from_tree(
            tree,
            calls.make_pull_object_fn_protobuf(pull, self.node, run),
            calls.make_confirm_message_received_fn_protobuf(confirm, self.node, run),
            return_type=Message,
            initial_backoff=0.2,
            backoff_cap=2,
        )
        set_id(message, tree.object_id)
        return message

    def send(self, reply: Message) -> None:
        def announce(**parts: Any) -> Any:
            return self._persist(
                self._client.PushMessages, fleet_pb2.PushMessagesRequest(node=self.node, **parts)
            )

        send, run = partial(self._persist, self._client.PushObject), reply.metadata.run_id
        push(reply, announce, partial(calls.make_push_object_fn_protobuf, send, self.node, run))

    def download(self, nonce: bytes, path: Path, size: int) -> None:
        """After a cut, it goes on from the last byte that came."""
        path.parent.mkdir(0o700, exist_ok=True)

        def fetch(file: BinaryIO) -> None:
            start, stop = file.tell(), min(file.tell() + LARGEST_REQUEST, size)
            with self._parcel("GET", nonce, {"range": f"bytes={start}-{stop - 1}"}) as response:
                # A proxy may ignore the range.
                file.seek(start if response.status_code == httpx.codes.PARTIAL_CONTENT else 0)
                for chunk in response.iter_raw():
                    if file.write(chunk) and file.tell() > size:
                        raise WithdrawnError
            if file.tell() <= start:
                raise httpx.ReadError("an empty answer")

        with self._in_transfer(), path.open("wb") as file:
            while file.tell() < size:
                self._persist(fetch, file)

    def upload(self, nonce: bytes, path: Path) -> None:
        """After a cut, it asks how much has come, and goes on from there."""
        content, arrived = mapped(path), list[int]()

        def put(start: int, stop: int) -> int:
            with self._parcel("PUT", nonce, {OFFSET_HEADER: str(start)}, content[start:stop]) as response:
                response.read()
                return int(response.headers.get(OFFSET_HEADER, ""))

        def go_on(size: int) -> int:
            start = arrived.pop() if arrived else put(0, 0)
            arrived.append(put(start, min(start + LARGEST_REQUEST, size)))
            return arrived[0]

        arrived.append(0)
        with self._in_transfer():
            while self._persist(go_on, len(content)) < len(content):
                pass

    def keep_alive(self) -> None:
        """Ends the session if the SuperLink no longer knows the node."""
        while not self.ended.wait(min(self._interval / 3, 10)):
            try:
                self._beat()
            except httpx.HTTPError as error:
                if not _may_pass(error):
                    self.ended.set()
            except ValueError:  # Something on the way has answered in the server's place.
                continue

    def _beat(self, promised: float | None = None) -> None:
        with self._beating:  # Or an older promise could overtake a newer.
            self._promised = promised or self._promised
            request = SendNodeHeartbeatRequest(node=self.node, heartbeat_interval=self._promised)
            self._client.SendNodeHeartbeat(request)
        self._on_beat()

    @contextlib.contextmanager
    def _in_transfer(self) -> Iterator[None]:
        """The SuperLink waits for as long as a node's last heartbeat asked."""
        self._persist(self._beat, min(PATIENCE_IN_TRANSFER * self._interval, HEARTBEAT_MAX_INTERVAL))
        yield
        self._persist(self._beat, self._interval)

    @contextlib.contextmanager
    def _parcel(
        self, method: str, nonce: bytes, headers: dict[str, str], content: Blob = b""
    ) -> Iterator[httpx.Response]:
        # In small writes, since the timeout applies to each.
        chunks = (bytes(content[at : at + 2**18]) for at in range(0, len(content), 2**18))
        headers |= {
            NONCE_HEADER: nonce.hex(),
            "content-length": str(len(content)),
            "accept-encoding": "identity",
        }
        url = self._client._base_url + PARCEL_PATH
        with self._client._client.stream(method, url, headers=headers, content=chunks) as response:
            if response.status_code == httpx.codes.NOT_FOUND:
                raise WithdrawnError
            yield response.raise_for_status()

    def _persist[Request, Response](self, call: Callable[[Request], Response], request: Request) -> Response:
        while True:
            try:
                return call(request)
            except httpx.HTTPError as error:
                if not _may_pass(error) or self.ended.wait(1):
                    raise


class Fleet:
    """The fleet API at an address, as one node calls it."""

    def __init__(
        self, contact: Contact, address: str, proxy_ca: Path | None = None, kit: Path | None = None
    ) -> None:
        """In `kit` it notes its session, so that a node which is restarted can end that at once."""
        if contact.node_key is None:
            raise InputError("The kit has no node key.")
        key = bytes_to_private_key(contact.node_key.encode())
        self._contact, self._public_key = contact, public_key_to_bytes(key.public_key())
        os.environ["no_proxy"] = no_proxy()
        self._client = FleetHttpClient(
            f"https://{address}",
            interceptors=[NodeAuthHttpInterceptor(key, key.public_key())],
            verify=_trust(contact, proxy_ca),
            timeout=contact.offline_after,
        )
        self._client._client.follow_redirects = False  # Or the server could aim the node at any host.
        self._note, self._unclosed = kit and kit / SESSION_FILE, None
        with contextlib.suppress(OSError, ValueError):
            self._unclosed = int(self._note.read_text()) if self._note else None

    @contextlib.contextmanager
    def session(self, on_beat: Callable[[], None]) -> Iterator[Session]:
        self._deactivate()
        interval = self._contact.offline_after / HEARTBEAT_PATIENCE
        request = fleet_pb2.ActivateNodeRequest(public_key=self._public_key, heartbeat_interval=interval)
        self._unclosed = self._client.ActivateNode(request).node_id
        if self._note:
            self._note.write_text(str(self._unclosed))
        session = Session(self._client, self._unclosed, interval, on_beat)
        heart = threading.Thread(target=session.keep_alive, daemon=True)
        heart.start()
        try:
            on_beat()
            yield session
        finally:
            session.ended.set()
            heart.join()  # A later heartbeat would bring the node online again.
            self._deactivate()

    def _deactivate(self) -> None:
        """The SuperLink opens no session for a node that it still takes to be online."""
        if self._unclosed is not None:
            try:
                self._client.DeactivateNode(fleet_pb2.DeactivateNodeRequest(node_id=self._unclosed))
            except httpx.HTTPError as error:
                if _may_pass(error):
                    return
            self._unclosed = None
            if self._note:
                self._note.unlink(missing_ok=True)


def _trust(contact: Contact, proxy_ca: Path | None) -> ssl.SSLContext:
    """The federation's CA has signed one certificate and can sign no other, so that holds under any name."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=contact.ca)
    context.check_hostname = bool(proxy_ca)
    if not proxy_ca:
        context.verify_flags |= ssl.VERIFY_X509_STRICT
    else:
        try:
            context.load_verify_locations(proxy_ca)
        except OSError as error:
            raise InputError(f"proxy-ca: {proxy_ca} is no certificate in PEM ({error.strerror}).") from None
    return context


def is_login(request: httpx.Request) -> bool:
    return request.url.path == FLEET_PATH + FLEET_CALLS[0]


def _may_pass(error: httpx.HTTPError) -> bool:
    return not isinstance(error, httpx.HTTPStatusError) or error.response.is_server_error
