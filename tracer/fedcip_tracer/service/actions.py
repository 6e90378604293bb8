"""The log's requests in words."""

import re

FROM_FOLDER = "POST (hand-over folder)"
"""Stands for the request where the tracer took a ledger by itself."""
_ACTIONS = {
    re.escape(FROM_FOLDER): ("took a ledger from the hand-over folder", ""),
    "POST /login": ("logged in", "log in"),
    "POST /logout": ("logged out", "log out"),
    "POST /audits": ("audited files outside any case", "audit files outside any case"),
    "POST /cases": ("opened a case", "open a case"),
    r"POST /cases/(\d+)": (r"changed case \1", r"change case \1"),
    r"POST /cases/(\d+)/files": (r"added files to case \1", r"add files to case \1"),
    r"POST /cases/(\d+)/files/\w+/withdraw": (
        r"withdrew a file from case \1",
        r"withdraw a file from case \1",
    ),
    "POST /ledger": ("brought in a hand-over", "bring in a hand-over"),
    "GET /(cases)?": ("listed the cases", "list the cases"),
    r"GET /cases/(\d+)": (r"looked at case \1", r"look at case \1"),
    r"GET /cases/(\d+)/report": (r"took the report of case \1", r"take the report of case \1"),
    r"GET /cases/(\d+)/bundle": (r"took the evidence of case \1", r"take the evidence of case \1"),
    "GET /ledgers?": ("looked at the ledger", "look at the ledger"),
    "GET /log": ("read the log", "read the log"),
}


def in_words(request: str, status: int) -> str:
    for pattern, (done, tried) in _ACTIONS.items():
        if found := re.fullmatch(pattern, request.replace(" /api/", " /", 1)):
            return found.expand(done if status < 400 else f"tried to {tried}")
    return f"asked for {request.partition(' ')[2]}"
