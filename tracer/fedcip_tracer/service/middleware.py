"""What every request passes through.

1. Without the token or a session it is refused before a byte of its body is read, unless its path is open.
2. Its body is cut off at `request.state.body_limit`, which is small until a route that streams raises it.
3. It is in the log before its answer is sent, with what its route put in `request.state.detail`.
"""

import time
from urllib.parse import urlencode

from fastapi import HTTPException, Request, Response
from fastapi.responses import JSONResponse, RedirectResponse
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fedcip_tracer.service.auth import Access
from fedcip_tracer.service.database import Database
from fedcip_tracer.service.schemas import one_line

OPEN_PATHS = ("/health", "/login", "/style.css")
SMALL_BODY_BYTES = 2**16
REFUSAL_SECONDS = 10
"""One refusal for each address is logged in this time, so that strangers cannot fill the disk."""
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; img-src data:; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def wants_page(request: Request) -> bool:
    return "text/html" in request.headers.get("accept", "") and not request.scope["path"].startswith("/api/")


class AuthMiddleware:
    def __init__(self, app: ASGIApp, access: Access, database: Database) -> None:
        self._app, self._access, self._database = app, access, database
        self._refused: set[tuple[str, bool]] = set()
        self._period = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, received = Request(scope), 0
        state = request.state
        state.auditor, state.detail, state.body_limit = self._access.auditor(request), "", SMALL_BODY_BYTES
        length = int(request.headers.get("content-length", 0))

        async def limited() -> Message:
            nonlocal received
            _require(length, state.body_limit)
            message = await receive()
            received += len(message.get("body", b""))
            _require(received, state.body_limit)
            return message

        async def logged(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(HEADERS)
                # Uvicorn would read the rest of a body to discard it, and hangs up after a crash anyway.
                if received < length or "transfer-encoding" in request.headers or message["status"] == 500:
                    headers["Connection"] = "close"
                await self._log(request, message["status"])
            await send(message)

        is_let_in = state.auditor is not None or scope["path"] in OPEN_PATHS
        await (self._app if is_let_in else _refusal(request))(scope, limited, logged)

    async def _log(self, request: Request, status: int) -> None:
        state, path = request.state, request.scope["path"]
        address = request.client.host if request.client else ""
        if request.method != "POST" and path in (*OPEN_PATHS, "/forms.js"):
            return
        if state.auditor is None:
            if (period := time.monotonic() // REFUSAL_SECONDS) != self._period:
                self._period, self._refused = period, set()
            if (key := (address, path == "/login")) in self._refused:
                return
            self._refused.add(key)
        asked = one_line(f"{request.method} {path}"[:200])  # Without the query, in case a token is in it.
        await run_in_threadpool(self._database.log, state.auditor, address, asked, status, state.detail)


def _require(size: int, limit: int) -> None:
    if size > limit:
        raise HTTPException(413, f"The request is over the limit of {limit:,} bytes.")


def _refusal(request: Request) -> Response:
    if wants_page(request):
        query = {"back": request.scope["path"]} | ({"undone": "1"} if request.method == "POST" else {})
        return RedirectResponse(f"/login?{urlencode(query)}", 303)
    detail = "The token is missing or wrong. Send it as `Authorization: Bearer TOKEN`, or log in again."
    return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
