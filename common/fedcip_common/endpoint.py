"""A model behind a URL. Whatever goes wrong is an error, and never counts as an answer."""

import json
import re
import reprlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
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
LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1")
"""No proxy variable applies to these hosts."""

Forms = Mapping[str, Callable[[Any], Any]]
"""The ways in which an input can be put into JSON, by name. The first is the usual one."""


@dataclass(frozen=True)
class Endpoint:
    """Posts such as `{"texts": [...]}` and reads `{"labels": [...]}`, unless told other shapes.

    In `request`, a string such as "$texts" stands for a batch, or "$text" for one input a request. `response`
    is a dotted path to the answers, in which a number picks one item of a list and `*` takes them all.
    """

    url: str = field(repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    request: Any = None
    response: str | None = None
    batch_size: int = 32
    timeout: float = 30
    retries: int = 3
    rate: float | None = None
    """The most requests a second."""
    _due: list[float] = field(default_factory=lambda: [0.0], init=False, repr=False, compare=False)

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
        if self.rate is not None and not 0 < self.rate < inf:
            raise InputError("The rate is the most requests a second, and must be above 0.")

    @property
    def place(self) -> str:
        """The URL without the parts that may hold a token."""
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"

    def placeholder(self, forms: Forms) -> str:
        """The one that the request has."""
        known = [f"${name}{plural}" for name in forms for plural in ("s", "")]
        if self.request is None:
            return known[0]
        found = [each for each in known if _fill(self.request, {each: None}) != self.request]
        if len(found) != 1:
            raise InputError(f"The request must hold just one of the strings {', '.join(known)}.")
        return found[0]

    def ask(
        self,
        inputs: Sequence[Any],
        forms: Forms,
        read: Callable[[Any], Any],
        usual: Sequence[str] = ("labels",),
    ) -> Iterator[list[Any]]:
        """Each request's answers as they come. `read` raises ValueError for what is no answer.

        Without a `response`, they are at the first of the `usual` paths that the reply has.
        """
        paths = usual if self.response is None else [self.response]
        placeholder = self.placeholder(forms)
        is_single = placeholder[1:] in forms
        name, size = (placeholder[1:], 1) if is_single else (placeholder[1:-1], self.batch_size)
        template = {placeholder[1:]: placeholder} if self.request is None else self.request
        # Predicting changes nothing, so a POST may be sent again.
        retry = Retry(
            total=self.retries,
            allowed_methods=None,
            status_forcelist=(408, 429, 500, 502, 503, 504),
            backoff_factor=0.5,
            retry_after_max=MAX_WAIT_SECONDS,
            raise_on_status=False,
        )
        with requests.Session() as session:
            session.mount(f"{urlsplit(self.url).scheme}://", HTTPAdapter(max_retries=retry))
            if "authorization" in map(str.lower, self.headers):
                session.auth = lambda request: request  # Else an entry in ~/.netrc would replace it.
            for start in range(0, len(inputs), size):
                batch = [forms[name](each) for each in inputs[start : start + size]]
                body = _fill(template, {placeholder: batch[0] if is_single else batch})
                try:
                    answers = list(map(read, _answers(self._post(session, body), paths, len(batch))))
                except (requests.RequestException, ValueError, RecursionError) as error:
                    raise InputError(
                        f"The query to {self.place} failed after {start} of {len(inputs)} {name}s, so there "
                        f"is no verdict: {_cause(error)}."
                    ) from None
                yield answers

    def _post(self, session: requests.Session, request: Any) -> Any:
        time.sleep(max(0, self._due[0] - time.monotonic()))
        self._due[0] = time.monotonic() + 1 / (self.rate or inf)
        with session.post(
            self.url,
            json=request,
            headers={name: value.strip() for name, value in self.headers.items()},
            timeout=self.timeout,
            allow_redirects=False,  # The inputs are private, and go only where the user sent them.
            stream=True,
            proxies={"no_proxy": host}
            if LOOPBACK.fullmatch(host := urlsplit(self.url).hostname or "")
            else {},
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


def _answers(reply: Any, paths: Sequence[str], count: int) -> list[Any]:
    for path in paths:
        with suppress(LookupError, TypeError, ValueError):
            found = _follow(reply, path.split(".") if path else [])
            break
    else:
        missing = " and no ".join(map(repr, paths))
        raise ValueError(f"there is no {missing} in the reply {reprlib.repr(reply)}; set --response")
    # The one answer to one input may itself be a list, of scores.
    answers = found if isinstance(found, list) and (count > 1 or len(found) == 1) else [found]
    if len(answers) != count:
        raise ValueError(f"the reply has {len(answers)} answers for {count} inputs")
    return answers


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
