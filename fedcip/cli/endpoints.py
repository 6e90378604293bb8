"""The options that reach a suspect behind a URL."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from fedcip.cli.options import sharing
from fedcip_common.errors import InputError


def _settings(
    header: Annotated[
        list[str] | None, Option(metavar="NAME:VALUE", help="A request header, or @FILE with one a line.")
    ] = None,
    request: Annotated[
        str | None,
        Option(help='The JSON body, with such as "$texts" for a batch, or "$text" for one input a request.'),
    ] = None,
    response: Annotated[
        str | None, Option(help="The path to the answers, such as results.*.label. [default: labels]")
    ] = None,
    batch_size: Annotated[int, Option(help="Inputs in a request.")] = 32,
    timeout: Annotated[float, Option(help="Seconds of silence after which a request fails.")] = 30,
    retries: Annotated[int, Option(help="Further tries for a request that fails.")] = 3,
    rate: Annotated[float | None, Option(help="The most requests a second.")] = None,
) -> dict[str, Any]:
    try:
        body = None if request is None else json.loads(request)
    except ValueError as error:
        raise InputError(f"--request is not JSON ({error}). Put it in single quotes.") from error
    return {
        "headers": _headers(header or []),
        "request": body,
        "response": response,
        "batch_size": batch_size,
        "timeout": timeout,
        "retries": retries,
        "rate": rate,
    }


with_endpoint = sharing(_settings)
"""Gives a command these options, and an Endpoint's settings as the first argument."""


def _headers(options: list[str]) -> dict[str, str]:
    """A file keeps a token out of the shell's history and the process list."""
    lines: list[str] = []
    for option in options:
        is_file = option.startswith("@")
        lines += Path(option[1:]).read_text("utf-8-sig", "replace").splitlines() if is_file else [option]
    return pairs([line for line in lines if line.strip()], ":", "--header NAME:VALUE")


def pairs(options: list[str], separator: str, form: str) -> dict[str, str]:
    parts = [option.partition(separator) for option in options]
    if not all(name.strip() and found for name, found, _ in parts):
        raise InputError(f"Write each as {form}.")
    return {name.strip(): value.strip() for name, _, value in parts}
