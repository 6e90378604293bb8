"""The web pages. They are rendered here, and all of them work without a script."""

import re
import secrets
from functools import cache
from typing import Annotated
from urllib.parse import urlencode

from fastapi import APIRouter, Form, Query, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import ChoiceLoader, PackageLoader

from fedcip_tracer.report import html
from fedcip_tracer.service import api
from fedcip_tracer.service.auth import UNNAMED, Access
from fedcip_tracer.service.schemas import MAX_NOTE, CaseChange, LogFilter, NewCase, Note, one_line

DIGITS = 12
"""Of a SHA-256 in an address."""

router = APIRouter(include_in_schema=False)
_templates = html.templates.overlay(
    loader=ChoiceLoader([PackageLoader("fedcip_tracer.service"), PackageLoader("fedcip_tracer.report")])
)


def render(request: Request, template: str, status: int = 200, **context: object) -> Response:
    shared = {
        "auditor": request.state.auditor,
        "upload_limit": request.app.state.upload_limit,
        "max_note": MAX_NOTE,
    }
    return HTMLResponse(_templates.get_template(f"{template}.html").render(shared | context), status)


@cache
def _asset(*names: str) -> str:
    return "\n".join(_templates.get_template(name).render() for name in names)


@router.get("/style.css")
async def style() -> Response:
    return Response(_asset("report.css", "service.css"), media_type="text/css")


@router.get("/forms.js")
async def script() -> Response:
    return Response(_asset("forms.js"), media_type="text/javascript")


@router.get("/login")
async def login(request: Request, back: str = "/", undone: bool = False) -> Response:
    return render(request, "login", back=back, name="", is_refused=False, undone=undone)


@router.post("/login")
async def log_in(
    request: Request,
    token: Annotated[str, Form()] = "",
    name: Annotated[str, Form()] = "",
    back: Annotated[str, Form()] = "/",
) -> Response:
    access: Access = request.app.state.access
    if not access.is_token(token):
        return render(request, "login", 401, back=back, name=name, is_refused=True, undone=False)
    request.state.auditor = one_line(name) or UNNAMED
    page = re.match(r"/(cases/[0-9]+|ledger|log)(?=/|$)", back)
    response = RedirectResponse(page[0] if page else "/", 303)
    # The origin tells of HTTPS that a proxy has ended.
    secure = request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:")
    access.log_out(request)
    session = access.log_in(request.state.auditor)
    response.set_cookie(access.cookie, session, secure=secure, httponly=True, samesite="lax")
    return response


@router.post("/logout")
async def log_out(request: Request) -> Response:
    request.app.state.access.log_out(request)
    response = RedirectResponse("/login", 303)
    response.delete_cookie(request.app.state.access.cookie)
    return response


@router.get("/")
def cases(request: Request) -> Response:
    held, key = api.list_ledgers(request), secrets.token_urlsafe()
    return render(request, "cases", cases=api.list_cases(request), ledgers=held, key=key)


@router.post("/cases")
def open_case(request: Request, new: Annotated[NewCase, Form()]) -> Response:
    return RedirectResponse(f"/cases/{api.open_case(request, new).id}", 303)


@router.get("/cases/{number}")
def case(request: Request, number: int, added: str = "") -> Response:
    service = api.service(request)
    cache, found = service.cache(), service.database.case(number)
    if unmeasured := cache.unmeasured(found):
        return render(request, "waiting", case=found, unmeasured=unmeasured)
    judged = cache.judged(found)
    api.log_verdict(request, judged.report)
    report, starts = judged.report, added.split()
    just_added = [leak for leak in report.leaks if leak.sha256[:DIGITS] in starts]
    return render(request, "case", case=judged, report=report, added=just_added, ledgers=service.ledgers())


@router.post("/cases/{number}")
async def change_case(request: Request, number: int, change: Annotated[CaseChange, Form()]) -> Response:
    await api.change_case(request, number, change)
    return RedirectResponse(f"/cases/{number}", 303)


@router.post("/cases/{number}/files")
async def add_files(request: Request, number: int) -> Response:
    await api.add_files(request, number)
    added = " ".join(file.sha256[:DIGITS] for file in request.state.added[:100])
    return RedirectResponse(f"/cases/{number}?{urlencode({'added': added})}", 303)


@router.post("/cases/{number}/files/{sha256}/withdraw")
async def withdraw_file(request: Request, number: int, sha256: str, why: Annotated[Note, Form()]) -> Response:
    await api.withdraw_file(request, number, sha256, why)
    return RedirectResponse(f"/cases/{number}", 303)


@router.get("/cases/{number}/report")
async def download_report(request: Request, number: int) -> Response:
    judged = await api.read_case(request, number)
    content = await api.slowly(request, html.render_report, judged.report, judged)
    return api.attachment(content, "text/html", f"case-{number}-report.html")


@router.get("/cases/{number}/bundle")
async def download_bundle(request: Request, number: int) -> Response:
    return await api.download_bundle(request, number)


@router.get("/ledger")
def ledger(request: Request) -> Response:
    return render(request, "ledger", ledgers=api.list_ledgers(request), news=())


@router.post("/ledger")
async def bring_in_ledger(request: Request) -> Response:
    news = (await api.bring_in_ledger(request)).news
    return render(request, "ledger", ledgers=await api.slowly(request, api.list_ledgers, request), news=news)


@router.get("/log")
def log(request: Request, only: Annotated[LogFilter, Query()]) -> Response:
    entries = api.read_log(request, only)
    older = only.model_dump(exclude_defaults=True) | {"before": entries[-1].id} if entries else {}
    return render(
        request, "log", entries=entries, only=only, older=older if len(entries) == only.limit else {}
    )
