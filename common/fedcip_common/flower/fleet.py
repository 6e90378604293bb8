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
from typing import Any

import httpx
from flwr.app import Message
from flwr.common.constant import HEARTBEAT_PATIENCE
from flwr.proto import fleet_pb2
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable import inflatable_protobuf_utils as calls
from flwr.supercore.inflatable import inflatable_utils as transfers
from flwr.supercore.primitives.asymmetric import bytes_to_private_key, public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedcip_common.errors import InputError
from fedcip_common.flower.environment import FLEET_CALLS, FLEET_PATH, no_proxy
from fedcip_common.flower.messages import push, set_id
from fedcip_common.kit.credentials import SERVER_NAME, Contact

DROPPED = transfers.ObjectPullError, transfers.ObjectPushError
"""What a session raises if the server has dropped a message that was on its way."""


class _ServerContext(ssl.SSLContext):
    """Asks for the name in the server's certificate at any address. Through a proxy, httpx has no way to."""

    def wrap_socket(self, *arguments: Any, **options: Any) -> ssl.SSLSocket:
        options["server_hostname"] = SERVER_NAME
        return super().wrap_socket(*arguments, **options)

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        options["server_hostname"] = SERVER_NAME
        return super().wrap_bio(*arguments, **options)


class Session:
    def __init__(self, client: FleetHttpClient, node: int) -> None:
        self._client, self.node = client, Node(node_id=node)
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

    def keep_alive(self, interval: float, on_beat: Callable[[], None]) -> None:
        """Ends the session if the SuperLink no longer knows the node."""
        request = SendNodeHeartbeatRequest(node=self.node, heartbeat_interval=interval)
        while not self.ended.wait(min(interval / 3, 10)):
            try:
                self._client.SendNodeHeartbeat(request)
                on_beat()
            except httpx.HTTPError as error:
                if not _may_pass(error):
                    self.ended.set()

    def _persist[Request, Response](self, call: Callable[[Request], Response], request: Request) -> Response:
        while True:
            try:
                return call(request)
            except httpx.HTTPError as error:
                if not _may_pass(error) or self.ended.wait(1):
                    raise


class Fleet:
    """The fleet API at an address, as one node calls it."""

    def __init__(self, contact: Contact, address: str) -> None:
        if contact.node_key is None:
            raise InputError("The kit has no node key.")
        key = bytes_to_private_key(contact.node_key.encode())
        self._contact, self._public_key = contact, public_key_to_bytes(key.public_key())
        context = _ServerContext(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        context.load_verify_locations(cadata=contact.ca)
        os.environ["no_proxy"] = no_proxy()
        self._client = FleetHttpClient(
            f"https://{address}",
            interceptors=[NodeAuthHttpInterceptor(key, key.public_key())],
            verify=context,
            timeout=contact.offline_after,
        )
        self._client._client.follow_redirects = False  # Or the server could aim the node at any host.
        self._unclosed: int | None = None

    @contextlib.contextmanager
    def session(self, on_beat: Callable[[], None]) -> Iterator[Session]:
        self._deactivate()
        interval = self._contact.offline_after / HEARTBEAT_PATIENCE
        request = fleet_pb2.ActivateNodeRequest(public_key=self._public_key, heartbeat_interval=interval)
        self._unclosed = self._client.ActivateNode(request).node_id
        session = Session(self._client, self._unclosed)
        heart = threading.Thread(target=session.keep_alive, args=(interval, on_beat), daemon=True)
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


def is_login(request: httpx.Request) -> bool:
    return request.url.path == FLEET_PATH + FLEET_CALLS[0]


def _may_pass(error: httpx.HTTPError) -> bool:
    return not isinstance(error, httpx.HTTPStatusError) or error.response.is_server_error
