"""Who is let in: whoever has the token, or a browser that has logged in with it.

A browser's cookie is a random session id, never the token, and counts only on the service's own pages and
in a link to one.
"""

import os
import secrets
import time
from pathlib import Path
from urllib.parse import unquote

from starlette.requests import HTTPConnection

from fedcip_common.crypto import keys
from fedcip_common.files import write_durably
from fedcip_tracer.service.database import Database
from fedcip_tracer.service.schemas import AUDITOR_HEADER, TOKEN_VARIABLE, check_token, one_line

TOKEN_FILE = "token"
SESSION_SECONDS = 12 * 3600
UNNAMED = "unnamed"


def find_token(store: Path) -> tuple[str, str]:
    """The token, and where it is kept. One is made if there is none."""
    if token := os.environ.get(TOKEN_VARIABLE, "").strip():
        return check_token(token, TOKEN_VARIABLE), TOKEN_VARIABLE
    path = store / TOKEN_FILE
    if not path.exists():
        write_durably(path, f"{secrets.token_urlsafe(32)}\n".encode())
    return check_token(path.read_text(errors="replace"), str(path)), str(path)


class Access:
    def __init__(self, token: str, cookie: str, database: Database) -> None:
        self._token, self.cookie, self._database = _digest(token), cookie, database
        self._sessions = database.sessions()

    def is_token(self, token: str) -> bool:
        return secrets.compare_digest(_digest(token.strip()), self._token)

    def log_in(self, auditor: str) -> str:
        now, session = time.time(), secrets.token_urlsafe(32)
        self._sessions = {key: each for key, each in self._sessions.items() if each[1] > now}
        self._sessions[self._key(session)] = (auditor, now + SESSION_SECONDS)
        self._database.save_sessions(self._sessions)
        return session

    def log_out(self, request: HTTPConnection) -> None:
        if self._sessions.pop(self._key(request.cookies.get(self.cookie, "")), None):
            self._database.save_sessions(self._sessions)

    def _key(self, session: str) -> bytes:
        """A new token ends every session."""
        return _digest(f"{self._token.hex()} {session}")

    def auditor(self, request: HTTPConnection) -> str | None:
        """The name of who is asking, or None if they may not."""
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and self.is_token(token):
            return one_line(unquote(request.headers.get(AUDITOR_HEADER, ""))) or UNNAMED
        auditor, expiry = self._sessions.get(self._key(request.cookies.get(self.cookie, "")), (None, 0))
        return auditor if expiry > time.time() and _is_from_own_page(request) else None


def _is_from_own_page(request: HTTPConnection) -> bool:
    """SameSite is not enough: to a cookie, another port or a sibling domain is the same site."""
    headers = request.headers
    if site := headers.get("sec-fetch-site"):
        is_link = request.scope["method"] == "GET" and headers.get("sec-fetch-dest") == "document"
        return site in ("same-origin", "none") or is_link
    # Browsers send that header only over HTTPS and to loopback.
    return request.scope["method"] == "GET" or headers.get("origin", "").partition("://")[2] == headers.get(
        "host"
    )


def _digest(secret: str) -> bytes:
    return keys.digest(secret.encode(errors="replace"))
