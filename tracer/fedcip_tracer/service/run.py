"""Runs the service until it is told to stop."""

import logging
import socket
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path

import uvicorn

from fedcip_common.errors import InputError
from fedcip_tracer.service.app import create_app
from fedcip_tracer.service.auth import find_token
from fedcip_tracer.service.cases import open_service

SHORT_TOKEN = 16
GRACE_SECONDS = 8

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Listening:
    host: str
    port: int
    certificate: Path | None
    key: Path | None


def serve(
    federations: Sequence[Path],
    handovers: Sequence[Path],
    store: Path,
    listening: Listening,
    workers: int,
    upload_limit: int,
) -> None:
    if listening.key and not listening.certificate:
        raise InputError("--tls-key needs --tls-cert.")
    with _listen(listening) as listener, open_service(federations, handovers, store, workers) as service:
        tempfile.tempdir = str(service.incoming.absolute())  # Readers unpack there, and /tmp may be memory.
        token, source = find_token(store)
        config = uvicorn.Config(
            create_app(service, token, upload_limit),
            lifespan="off",
            ws="none",
            log_level="warning",
            proxy_headers=False,  # Or any local client could choose the address under which it is logged.
            server_header=False,
            ssl_certfile=listening.certificate,
            ssl_keyfile=listening.key,
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        try:
            config.load()
        except OSError as error:
            raise InputError(
                f"Cannot use the certificate {listening.certificate} and its key: {error}."
            ) from error

        address, port = listener.getsockname()[:2]
        host = f"[{listening.host}]" if ":" in listening.host else listening.host
        logger.info(f"The tracer is at {'https' if listening.certificate else 'http'}://{host}:{port}")
        logger.info(f"Its token is in {source}, and its cases are in {store}.")
        if len(token) < SHORT_TOKEN:
            logger.info(f"Warning: a token of under {SHORT_TOKEN} characters may be guessed.")
        if not (listening.certificate or ip_address(address).is_loopback):
            logger.info(
                "Warning: without --tls-cert or a proxy for TLS, the token crosses the network in the clear."
            )
        for problem in filter(None, (held.problem for held in service.ledgers())):
            logger.info(f"Warning: the ledger in the store stays in use. {problem}")
        uvicorn.Server(config).run([listener])


def _listen(listening: Listening) -> socket.socket:
    family = socket.AF_INET6 if ":" in listening.host else socket.AF_INET
    if not listening.host:
        raise InputError("--host is empty. To listen on every address, say 0.0.0.0.")
    try:
        listener = socket.create_server((listening.host, listening.port), family=family)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {listening.host}, port {listening.port}: {error.strerror}."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
