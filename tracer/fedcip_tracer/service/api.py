"""The JSON interface. The pages call these functions too."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Annotated, Any

from anyio import to_thread
from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.security import HTTPBearer

from fedcip_common.bound import DEFAULT_BOUND
from fedcip_tracer.case import JudgedCase
from fedcip_tracer.report import text
from fedcip_tracer.report.schema import Report
from fedcip_tracer.service.cases import CaseService
from fedcip_tracer.service.schemas import (
    CaseChange,
    CaseSummary,
    HeldLedger,
    LogEntry,
    LogFilter,
    NewCase,
    Note,
    Problem,
)
from fedcip_tracer.service.uploads import Received, receive
from fedcip_tracer.verdicts import check_bound

# The middleware checks the token. The dependency only describes it.
router = APIRouter(
    prefix="/api", dependencies=[Depends(HTTPBearer(auto_error=False))], responses={"4XX": {"model": Problem}}
)


def service(request: Request) -> CaseService:
    found: CaseService = request.app.state.service
    return found


async def slowly[T](request: Request, work: Callable[..., T], *arguments: object) -> T:
    """Work that may wait for an examiner has threads of its own, so that other requests find one free."""
    return await to_thread.run_sync(work, *arguments, limiter=request.app.state.slow_threads)


def _received(request: Request) -> AbstractAsyncContextManager[Received]:
    return receive(request, service(request).incoming, request.app.state.upload_limit)


def _multipart(**descriptions: str) -> dict[str, Any]:
    """FastAPI would spool a body that it knew of, so these are described by hand."""
    files = {"type": "array", "items": {"type": "string", "format": "binary"}}
    fields = {
        name: ({"type": "string"} if name == "note" else files) | {"description": description}
        for name, description in descriptions.items()
    }
    content = {"multipart/form-data": {"schema": {"type": "object", "properties": fields}}}
    return {"requestBody": {"required": True, "content": content}}


_SUSPECTS = {
    "files": "Models and archives. Shards, and a model with its external data, are put together.",
    "shards": "Files that together are one suspect, such as those of a folder.",
}


def log_verdict(request: Request, report: Report) -> None:
    request.state.detail += f"{report.verdict}: {text.listed(report.candidates) or 'nobody'}"


def _log_file(request: Request, sha256: str, name: str) -> None:
    request.state.detail += f"{sha256} {name}\n"


@router.post("/audits", openapi_extra=_multipart(**_SUSPECTS))
async def audit(request: Request, bound: float = DEFAULT_BOUND) -> Report:
    """Audit files together, as `fedcip trace --json` does. Only the log keeps a record of them."""
    check_bound(bound)
    async with _received(request) as received:
        report = await slowly(request, service(request).audit, received, bound)
    for leak in report.leaks:
        _log_file(request, leak.sha256, leak.name)
    log_verdict(request, report)
    return report


@router.get("/cases")
def list_cases(request: Request) -> list[CaseSummary]:
    """Newest first."""
    return service(request).cases()


@router.post("/cases", status_code=201)
def open_case(request: Request, new: NewCase) -> JudgedCase:
    number = service(request).open_case(new, request.state.auditor)
    request.state.detail = f"case {number}: {new.title}"
    return service(request).case(number)


@router.get("/cases/{number}")
async def read_case(request: Request, number: int) -> JudgedCase:
    """If a newer ledger has come in, this waits until the case is judged again."""
    case = await slowly(request, service(request).case, number)
    log_verdict(request, case.report)
    return case


@router.post("/cases/{number}")
async def change_case(request: Request, number: int, change: CaseChange) -> JudgedCase:
    """Rename, close or reopen it. Its record keeps each change."""
    done = await to_thread.run_sync(service(request).change, number, change, request.state.auditor)
    request.state.detail = " and ".join(done) + f": {change.title}" * ("renamed" in done) + "\n"
    return await read_case(request, number)


@router.post("/cases/{number}/files", openapi_extra=_multipart(**_SUSPECTS, note="Where they were found."))
async def add_files(request: Request, number: int) -> JudgedCase:
    """All the files are added or none. One that is there already gains the note, and counts once."""
    await to_thread.run_sync(service(request).still_open, number)  # Refuse before the upload, not after.
    async with _received(request) as received:
        request.state.added = await slowly(
            request, service(request).add, number, received, request.state.auditor
        )
    for file in request.state.added:
        _log_file(request, file.sha256, file.name)
    request.state.detail += f"Found: {received.note}\n" * bool(received.note)
    return await read_case(request, number)


@router.post("/cases/{number}/files/{sha256}/withdraw")
async def withdraw_file(request: Request, number: int, sha256: str, why: Note | None = None) -> JudgedCase:
    """The file stays in the record, and stops counting until it is added again."""
    note = why.note if why else ""
    file = await to_thread.run_sync(service(request).withdraw, number, sha256, note, request.state.auditor)
    _log_file(request, sha256, file.name)
    request.state.detail += f"Reason: {note}\n" * bool(note)
    return await read_case(request, number)


@router.get(
    "/cases/{number}/bundle", response_class=Response, responses={200: {"content": {"application/zip": {}}}}
)
async def download_bundle(request: Request, number: int) -> Response:
    """The signed evidence bundle. It holds no secret."""
    content = await slowly(request, service(request).bundle, number)
    return attachment(content, "application/zip", f"case-{number}-evidence.zip")


def attachment(content: bytes | str, kind: str, name: str) -> Response:
    return Response(
        content, media_type=kind, headers={"Content-Disposition": f'attachment; filename="{name}"'}
    )


@router.get("/ledger")
def read_ledger(request: Request) -> HeldLedger:
    """Of the first federation."""
    return service(request).ledgers()[0]


@router.get("/ledgers")
def list_ledgers(request: Request) -> list[HeldLedger]:
    """Of each federation that the tracer covers."""
    return service(request).ledgers()


@router.post(
    "/ledger", openapi_extra=_multipart(files="The hand-over as one zip file, or its ledger and checkpoints.")
)
async def bring_in_ledger(request: Request) -> HeldLedger:
    """Bring in a hand-over whose ledger extends the one held. Every case is then judged again."""
    async with _received(request) as received:
        held = await slowly(request, service(request).bring_in, received.files)
    request.state.detail = f"{' '.join(held.news)} Head {held.head.hex()}"
    return held


@router.get("/log")
def read_log(request: Request, only: Annotated[LogFilter, Query()]) -> list[LogEntry]:
    """Who asked what, newest first."""
    return service(request).database.read_log(only)
