"""Works against a running service. It contacts that one address: no proxy, and no redirect."""

import os
import pwd
import ssl
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

import httpx
from pydantic import TypeAdapter

from fedcip_common.errors import InputError
from fedcip_common.kit.handover import hand_over
from fedcip_common.kit.kits import TERMS_FILE
from fedcip_tracer.case import JudgedCase
from fedcip_tracer.report.schema import Report
from fedcip_tracer.service import schemas
from fedcip_tracer.service.schemas import TOKEN_VARIABLE, CaseSummary, HeldLedger, LogEntry, lines, one_line

Part = tuple[str, str, Path]
"""A field, the name to show, and the file."""
CONNECT_SECONDS = 10


class TracerClient:
    def __init__(self, url: str, token_file: Path | None = None, authority: Path | None = None) -> None:
        """Without `token_file`, the token comes from the environment. `authority` signed the certificate."""
        token = token_file.read_text(errors="replace") if token_file else os.environ.get(TOKEN_VARIABLE)
        if token is None:
            raise InputError(
                f"Put the tracer's token in {TOKEN_VARIABLE}, or name its file with --token-file."
            )
        if not url.startswith(("http://", "https://")):
            raise InputError(f"The tracer's address must start with http:// or https://, unlike {url!r}.")
        self._url = url.rstrip("/")
        self._headers = {
            "Authorization": f"Bearer {schemas.check_token(token, str(token_file or TOKEN_VARIABLE))}",
            schemas.AUDITOR_HEADER: quote(one_line(os.environ.get(schemas.AUDITOR_VARIABLE) or _account())),
        }
        self._verify = ssl.create_default_context(cafile=authority)

    def audit(self, suspects: Iterable[Path], bound: float) -> Report:
        return self._ask(Report, "POST", "audits", _suspect_parts(suspects), params={"bound": bound})

    def open_case(self, title: str, bound: float) -> JudgedCase:
        return self._ask(JudgedCase, "POST", "cases", json={"title": title, "bound": str(bound)})

    def cases(self) -> list[CaseSummary]:
        return self._ask(list[CaseSummary], "GET", "cases")

    def case(self, number: int) -> JudgedCase:
        return self._ask(JudgedCase, "GET", f"cases/{number}")

    def add(self, number: int, suspects: Iterable[Path], note: str) -> JudgedCase:
        parts = _suspect_parts(suspects)
        return self._ask(JudgedCase, "POST", f"cases/{number}/files", parts, data={"note": note})

    def withdraw(self, number: int, sha256: str, note: str) -> JudgedCase:
        path = f"cases/{number}/files/{quote(sha256, safe='')}/withdraw"
        return self._ask(JudgedCase, "POST", path, json={"note": note})

    def change(self, number: int, title: str | None = None, closed: bool | None = None) -> JudgedCase:
        return self._ask(JudgedCase, "POST", f"cases/{number}", json={"title": title, "closed": closed})

    def bundle(self, number: int) -> bytes:
        return self._send("GET", f"cases/{number}/bundle", ())

    def ledgers(self) -> list[HeldLedger]:
        return self._ask(list[HeldLedger], "GET", "ledgers")

    def bring_in(self, handover: Path) -> HeldLedger:
        """A server's kit is packed first, so that its checkpoints travel for the owner's eyes only."""
        from fedcip_tracer.service.handovers import handover_files

        with TemporaryDirectory(prefix="fedcip-") as name:
            if (handover / TERMS_FILE).exists():
                hand_over(handover, handover := Path(name, "handover.zip"))
            if not (files := {handover.name: handover} if handover.is_file() else handover_files(handover)):
                raise InputError(f"There is no hand-over in {handover}.")
            return self._ask(HeldLedger, "POST", "ledger", [("files", *file) for file in files.items()])

    def log(self, limit: int, **only: object) -> list[LogEntry]:
        return self._ask(list[LogEntry], "GET", "log", params={"limit": limit, **only})

    def _ask[T](self, kind: type[T], method: str, path: str, parts: Iterable[Part] = (), **options: Any) -> T:
        content = self._send(method, path, parts, **options)
        try:
            return TypeAdapter(kind).validate_json(content)
        except ValueError:
            raise InputError(f"{self._url} is no FedCIP tracer, or one of another release.") from None

    def _send(self, method: str, path: str, parts: Iterable[Part], **options: Any) -> bytes:
        with ExitStack() as stack:
            files = [
                (field, (one_line(name), stack.enter_context(file.open("rb")))) for field, name, file in parts
            ]
            try:
                response = httpx.request(
                    method,
                    f"{self._url}/api/{path}",
                    headers=self._headers,
                    files=files or None,
                    timeout=httpx.Timeout(None, connect=CONNECT_SECONDS),  # An audit may queue for long.
                    verify=self._verify,
                    trust_env=False,
                    **options,
                )
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                raise InputError(f"There is no answer from the tracer at {self._url}: {error}") from error
        if response.is_success:
            return response.content
        try:
            detail = lines(schemas.Problem.model_validate_json(response.content).detail)
        except ValueError:
            detail = (
                f"{self._url} answered with status {response.status_code}, and not as a FedCIP tracer does."
            )
        raise (RuntimeError if response.status_code == 500 else InputError)(detail)


def _account() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # As in a container that runs under a bare number.
        return str(os.getuid())


def _suspect_parts(suspects: Iterable[Path]) -> list[Part]:
    from fedcip_tracer.suspect.parts import on_disk

    parts = []
    for number, each in enumerate(on_disk((str(path), path) for path in suspects)):
        if not each.files:
            raise InputError(f"Cannot use the suspect {each.name}: the folder is empty.")
        for name, path in each.files.items():
            in_folder = f"shards-{number}", f"{Path(each.name).absolute().name}/{name}", path
            parts.append(in_folder if len(each.files) > 1 else ("files", str(path), path))
    return parts
