"""Flower's SuperLink behind a gate. Run as a module, it takes the options of `flower-superlink`.

Flower serves its control API without a login, and stores whatever a node sends to anyone. Here:

1. A node makes the fleet calls, under Flower's own login, and sends nothing but small replies to the server.
2. Whoever has a request's nonce fetches its delivery, and uploads at most as many bytes.
3. The ServerApp calls the runtime API, under Flower's own token.
4. All else takes the secret, which only the user who runs the server can read.
"""

import hmac
import os
from contextlib import suppress
from pathlib import Path

import uvicorn
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.proto.fleet_pb2 import PushMessagesRequest
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.object_store import ObjectStore
from flwr.superlink.cli.flower_superlink import SuperLinkLifespan, _parse_superlink_lifespan_config
from flwr.superlink.main import create_app
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from fedcip_common.flower.environment import (
    FLEET_CALLS,
    FLEET_PATH,
    KIT_VARIABLE,
    NONCE_HEADER,
    OFFSET_HEADER,
    PARCEL_PATH,
    SECRET_HEADER,
)
from fedcip_common.protocol.parcels import Parcels

RUNTIME_PATH = "/v1/runtime/"
MOST_OBJECTS = 3
"""A message, its records, and the header."""


class Gate:
    def __init__(self, app: ASGIApp, parcels: Parcels, secret: bytes) -> None:
        self._app, self._parcels, self._secret = app, parcels, secret
        self._open = {FLEET_PATH + call for call in FLEET_CALLS}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = await self._route(Request(scope, receive)) if scope["type"] == "http" else self._app
        await answer(scope, receive, send)

    async def _route(self, request: Request) -> ASGIApp:
        path, shown = request.scope["path"], request.headers.get(SECRET_HEADER, "").encode()
        if path == PARCEL_PATH:
            return await self._parcel(request)
        if path in self._open or path.startswith(RUNTIME_PATH) or hmac.compare_digest(shown, self._secret):
            return self._app
        return Response(status_code=403)

    async def _parcel(self, request: Request) -> Response:
        try:
            nonce = bytes.fromhex(request.headers.get(NONCE_HEADER, "")[:64])
            offset = int(request.headers.get(OFFSET_HEADER, 0))
            delivery = self._parcels.delivery(nonce).stat()
            if request.method == "PUT":
                return await _append(request, self._parcels.upload(nonce), offset, delivery.st_size)
        except ValueError, FileNotFoundError:
            return Response(status_code=404)
        except OSError:
            return Response(status_code=507)
        response = FileResponse(
            self._parcels.delivery(nonce), headers={"cache-control": "no-store"}, stat_result=delivery
        )
        response.chunk_size = 2**20
        return response


async def _append(request: Request, path: Path, offset: int, most: int) -> Response:
    """Says how many bytes are there. None ever changes, so what the server has verified stays true."""
    with path.open("ab", buffering=0) as file, suppress(ClientDisconnect):
        async for chunk in request.stream():
            if offset + len(chunk) > most:
                return Response(status_code=413)
            if offset == os.fstat(file.fileno()).st_size:
                file.write(chunk)
            offset += len(chunk)
    return Response(headers={OFFSET_HEADER: str(path.stat().st_size)})


class RepliesOnly:
    """Flower takes one reply to each request, so this bounds what a node can make the SuperLink hold."""

    def __init__(self, app: ASGIApp, store: ObjectStore) -> None:
        self._app, self._store = app, store

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = scope.get("state", {}).get("protobuf_request")
        is_refused = isinstance(call, PushMessagesRequest) and not self._is_small_reply(call)
        refusal = JSONResponse({"detail": "A node sends replies, and nothing else."}, 403)
        await (refusal if is_refused else self._app)(scope, receive, send)

    def _is_small_reply(self, call: PushMessagesRequest) -> bool:
        if not len(call.messages_list) == len(call.message_object_trees) == 1:
            return False
        metadata, tree = call.messages_list[0].metadata, call.message_object_trees[0]
        return (
            bool(metadata.reply_to_message_id)
            and (metadata.src_node_id, metadata.dst_node_id) == (call.node.node_id, SUPERLINK_NODE_ID)
            and len(list(iterate_object_tree(tree))) <= MOST_OBJECTS
            and tree.object_id == metadata.message_id
            # A reply may be announced again, and Flower would take other objects each time.
            and (tree.object_id not in self._store or self._store.get_object_tree(tree.object_id) == tree)
        )


def main() -> None:
    config = _parse_superlink_lifespan_config()
    app = create_app(config, SuperLinkLifespan)
    app.user_middleware.append(
        Middleware(RepliesOnly, app.state.linkstate_factory.objectstore_factory.store())
    )
    if not config.superexec_auth_secret:
        raise SystemExit("The gate needs --superexec-auth-secret-file.")
    uvicorn.run(
        Gate(app, Parcels.of(Path(os.environ[KIT_VARIABLE])), config.superexec_auth_secret),
        host=config.host,
        port=config.port,
        ssl_keyfile=config.ssl_keyfile,
        ssl_certfile=config.ssl_certfile,
        log_level="error",
    )


if __name__ == "__main__":
    main()
