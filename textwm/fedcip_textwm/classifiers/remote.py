"""A classifier behind a URL. Whatever goes wrong is an error, and never counts as a miss."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter
from urllib3 import Retry

from fedcip_common.errors import InputError

MAX_REPLY_BYTES = 2**24
MAX_WAIT_SECONDS = 120
BATCH, SINGLE = "$texts", "$text"


@dataclass(frozen=True)
class RemoteClassifier:
    """Posts `{"texts": [...]}` and reads `{"labels": [...]}`, unless told other shapes.

    In `request`, the string "$texts" stands for a batch, or "$text" for one text a request. `response` is a
    dotted path to the labels, in which a number picks one item of a list and `*` takes them all.
    """

    url: str = field(repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    request: Any = field(default_factory=lambda: {"texts": BATCH})
    response: str = "labels"
    batch_size: int = 32
    timeout: float = 30
    retries: int = 3

    def __post_init__(self) -> None:
        try:
            requests.Request("POST", self.url).prepare()
            if urlsplit(self.url).scheme not in ("http", "https"):
                raise ValueError
        except ValueError:
            raise InputError("The URL is not valid. Give one like https://host/predict.") from None
        for name, value in self.headers.items():
            if not f"{name}{value}".isascii() or not f"{name}{value}".isprintable():
                raise InputError(f"The header {name!r} has a line break or a character beyond ASCII.")
        if self.batch_size < 1 or not 0 < self.timeout < inf or self.retries < 0:
            raise InputError("batch-size and timeout must be above 0, and retries must not be negative.")
        if self._has(BATCH) == self._has(SINGLE):
            raise InputError(f'The request must hold either the string "{BATCH}" or "{SINGLE}".')

    def __call__(self, texts: Sequence[str]) -> list[Any]:
        # Predicting changes nothing, so a POST may be sent again.
        retry = Retry(
            total=self.retries,
            allowed_methods=None,
            status_forcelist=(408, 429, 500, 502, 503, 504),
            backoff_factor=0.5,
            retry_after_max=MAX_WAIT_SECONDS,
            raise_on_status=False,
        )
        size = 1 if self._has(SINGLE) else self.batch_size
        labels = []
        with requests.Session() as session:
            session.mount(f"{urlsplit(self.url).scheme}://", HTTPAdapter(max_retries=retry))
            if "authorization" in map(str.lower, self.headers):
                session.auth = lambda request: request  # Else an entry in ~/.netrc would replace it.
            for start in range(0, len(texts), size):
                batch = list(texts[start : start + size])
                try:
                    labels += self._labels(self._post(session, batch), len(batch))
                except (requests.RequestException, ValueError, RecursionError) as error:
                    host = urlsplit(self.url).netloc.rpartition("@")[2]
                    raise InputError(
                        f"The query to {host} failed after {start} of {len(texts)} texts, so there is no "
                        f"verdict: {_cause(error)}."
                    ) from None
        return labels

    def _has(self, placeholder: str) -> bool:
        return bool(_fill(self.request, {placeholder: None}) != self.request)

    def _post(self, session: requests.Session, batch: list[str]) -> Any:
        with session.post(
            self.url,
            json=_fill(self.request, {BATCH: batch, SINGLE: batch[0]}),
            headers={name: value.strip() for name, value in self.headers.items()},
            timeout=self.timeout,
            allow_redirects=False,  # The triggers are secret, and go only where the user sent them.
            stream=True,
        ) as reply:
            body = bytearray()
            for chunk in reply.iter_content(2**16):
                body += chunk
                if len(body) > MAX_REPLY_BYTES:
                    raise ValueError(f"the reply is over {MAX_REPLY_BYTES >> 20} MiB")
        start = body[:200].decode(errors="replace")
        if reply.is_redirect:
            raise ValueError(f"it redirects to {reply.headers['location']!r}; name that URL if you trust it")
        if not 200 <= reply.status_code < 300:
            raise ValueError(f"HTTP {reply.status_code}, {start!r}")
        try:
            return json.loads(body)
        except ValueError:
            raise ValueError(f"the reply is not JSON, {start!r}") from None

    def _labels(self, reply: Any, count: int) -> list[Any]:
        try:
            found = _follow(reply, self.response.split(".") if self.response else [])
        except (LookupError, TypeError, ValueError):
            raise ValueError(
                f"there is no {self.response!r} in the reply {reprlib.repr(reply)}; set --response"
            ) from None
        labels = found if isinstance(found, list) else [found]
        if len(labels) != count:
            raise ValueError(f"the reply has {len(labels)} labels for {count} texts")
        for label in labels:
            if not isinstance(label, str | int | float):
                raise ValueError(f"{reprlib.repr(label)} is not a label; check --response")
        return labels


def _fill(template: Any, values: Mapping[str, Any]) -> Any:
    """Placeholders are replaced in the parsed JSON, so no text can change the request's shape."""
    if isinstance(template, dict):
        return {name: _fill(value, values) for name, value in template.items()}
    if isinstance(template, list):
        return [_fill(value, values) for value in template]
    return values.get(template, template) if isinstance(template, str) else template


def _follow(value: Any, path: list[str]) -> Any:
    if not path:
        return value
    if not isinstance(value, list):
        return _follow(value[path[0]], path[1:])
    if path[0] == "*":
        return [_follow(item, path[1:]) for item in value]
    return _follow(value[int(path[0])], path[1:])


def _cause(error: BaseException) -> str:
    """The innermost reason. The wrappers around it quote the URL, which may hold a token."""
    if isinstance(error, requests.RequestException):
        while error.__context__:
            error = error.__context__
    return str(error)
