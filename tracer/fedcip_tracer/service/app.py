"""Puts the routes behind the login, and turns errors into answers."""

import errno
import logging
from importlib.metadata import version
from typing import Any

from anyio import CapacityLimiter
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from fedcip_common.errors import InputError
from fedcip_tracer.service import api, pages
from fedcip_tracer.service.auth import Access
from fedcip_tracer.service.cases import CaseService
from fedcip_tracer.service.errors import ConflictError, NotFoundError
from fedcip_tracer.service.middleware import AuthMiddleware, wants_page
from fedcip_tracer.service.schemas import lines

SLOW_THREADS = 32


def create_app(service: CaseService, token: str, upload_limit: int) -> ASGIApp:
    # FastAPI's pages for the description would load scripts from other hosts.
    app = FastAPI(
        title="FedCIP tracer",
        version=version("fedcip"),
        docs_url=None,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    # Cookies know nothing of ports, so two federations' tracers on one host need different names.
    access = Access(token, f"fedcip-{service.ledgers()[0].commitment.hex()[:8]}", service.database)
    app.state.service, app.state.access, app.state.upload_limit = service, access, upload_limit
    app.state.slow_threads = CapacityLimiter(SLOW_THREADS)

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> dict[str, str]:
        """Needs no token, and says nothing of the federation."""
        return {"status": "ok"}

    app.include_router(api.router)
    app.include_router(pages.router)
    for kind in (InputError, HTTPException, RequestValidationError, ClientDisconnect, OSError, Exception):
        app.add_exception_handler(kind, _answer)
    # Around the whole application, so that the answer to a crash is logged too.
    return AuthMiddleware(app, access, service.database)


async def _answer(request: Request, error: Exception) -> Response:
    status, detail = _explain(error)
    request.state.detail += (detail := lines(detail))
    if wants_page(request):
        return pages.render(request, "problem", status, detail=detail)
    return JSONResponse({"detail": detail}, status, getattr(error, "headers", None))


def _explain(error: Exception) -> tuple[int, str]:
    match error:
        case NotFoundError():
            return 404, str(error)
        case ConflictError():
            return 409, str(error)
        case InputError():
            return 400, str(error)
        case HTTPException():
            return error.status_code, error.detail
        case RequestValidationError():
            return 422, " ".join(map(_in_words, error.errors()[:5]))
        case ClientDisconnect():
            return 400, "The upload was broken off."
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return 507, "The tracer's disk is full."
        case OSError():
            logging.getLogger("uvicorn.error").error("A request failed.", exc_info=error)
    return 500, "This is a fault in the tracer, and says nothing about your files. Its output has the cause."


def _in_words(error: dict[str, Any]) -> str:
    field, limits = f"{error['loc'][-1]!s:.50}", error.get("ctx", {})
    match error["type"]:
        case "missing" | "string_too_short":
            return f"The {field} is missing."
        case "string_too_long":
            return f"The {field} may have at most {limits['max_length']:,} characters."
        case "int_parsing" | "float_parsing":
            return f"The {field} must be a number."
        case "extra_forbidden":
            return f"There is no field {field!r}."
        case "json_invalid":
            return "The request is not JSON."
    return f"The {field} is not one that can be used."
