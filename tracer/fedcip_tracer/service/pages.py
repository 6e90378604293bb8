"""The web pages. They are rendered here, and all of them work without a script."""

import re
from functools import cache
from typing import Annotated

from fastapi import APIRouter, Form, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import ChoiceLoader, PackageLoader

from fedcip_tracer.report import html
from fedcip_tracer.service import api
from fedcip_tracer.service.auth import UNNAMED, Access
from fedcip_tracer.service.middleware import wants_page
from fedcip_tracer.service.schemas import MAX_NOTE, NewCase, Note, one_line

LOG_ROWS = 100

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


def _done(request: Request, location: str) -> Response:
    """The upload script loads the page again by itself."""
    return RedirectResponse(location, 303) if wants_page(request) else Response(status_code=204)


@cache
def _asset(*names: str) -> str:
    return "\n".join(_templates.get_template(name).render() for name in names)


@router.get("/style.css")
async def style() -> Response:
    return Response(_asset("report.css", "service.css"), media_type="text/css")


@router.get("/upload.js")
async def script() -> Response:
    return Response(_asset("upload.js"), media_type="text/javascript")


@router.get("/login")
async def login(request: Request, back: str = "/") -> Response:
    return render(request, "login", back=back, name="", is_refused=False)


@router.post("/login")
async def log_in(
    request: Request,
    token: Annotated[str, Form()] = "",
    name: Annotated[str, Form()] = "",
    back: Annotated[str, Form()] = "/",
) -> Response:
    access: Access = request.app.state.access
    if not access.is_token(token):
        return render(request, "login", 401, back=back, name=name, is_refused=True)
    request.state.auditor = one_line(name) or UNNAMED
    response = RedirectResponse(back if re.fullmatch(r"/(cases/[0-9]+|ledger|log)", back) else "/", 303)
    # The origin tells of HTTPS that a proxy has ended.
    secure = request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:")
    session = access.log_in(request.state.auditor)
    response.set_cookie(access.cookie, session, secure=secure, httponly=True, samesite="strict")
    return response


@router.post("/logout")
async def log_out(request: Request) -> Response:
    request.app.state.access.log_out(request)
    response = RedirectResponse("/login", 303)
    response.delete_cookie(request.app.state.access.cookie)
    return response


@router.get("/")
def cases(request: Request) -> Response:
    return render(request, "cases", cases=api.list_cases(request), ledgers=api.list_ledgers(request))


@router.post("/cases")
def open_case(request: Request, new: Annotated[NewCase, Form()]) -> Response:
    return RedirectResponse(f"/cases/{api.open_case(request, new).id}", 303)


@router.get("/cases/{number}")
def case(request: Request, number: int) -> Response:
    service = api.service(request)
    cache, found = service.cache(), service.database.case(number)
    if unmeasured := cache.unmeasured(found):
        return render(request, "waiting", case=found, unmeasured=unmeasured)
    judged = cache.judged(found)
    api.log_verdict(request, judged.report)
    return render(request, "case", case=judged, report=judged.report, ledgers=service.ledgers())


@router.post("/cases/{number}/files")
async def add_files(request: Request, number: int) -> Response:
    await api.add_files(request, number)
    return _done(request, f"/cases/{number}")


@router.post("/cases/{number}/files/{sha256}/withdraw")
async def withdraw_file(request: Request, number: int, sha256: str, why: Annotated[Note, Form()]) -> Response:
    await api.withdraw_file(request, number, sha256, why)
    return _done(request, f"/cases/{number}")


@router.get("/cases/{number}/report")
async def download_report(request: Request, number: int) -> Response:
    judged = await api.read_case(request, number)
    content = await api.slowly(request, html.render_report, judged.report, judged)
    return api.attachment(content, "text/html", f"case-{number}-report.html")


@router.get("/ledger")
def ledger(request: Request) -> Response:
    return render(request, "ledger", ledgers=api.list_ledgers(request))


@router.post("/ledger")
async def bring_in_ledger(request: Request) -> Response:
    await api.bring_in_ledger(request)
    return _done(request, "/ledger")


@router.get("/log")
def log(request: Request, before: api.Before = None) -> Response:
    entries = api.read_log(request, before, LOG_ROWS)
    return render(request, "log", entries=entries, has_more=len(entries) == LOG_ROWS)
