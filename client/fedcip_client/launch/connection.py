"""How a member reaches the server, and what to mend when it cannot."""

import urllib.request
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from pathlib import Path
from urllib.parse import urlsplit

import httpx

from fedcip_common.config.models import LocalSettings, split_address
from fedcip_common.errors import InputError
from fedcip_common.flower.fleet import Fleet, is_login
from fedcip_common.kit.credentials import Contact


def fleet_of(contact: Contact, address: str, settings: LocalSettings, kit: Path | None = None) -> Fleet:
    try:
        return Fleet(contact, address, Path(settings.proxy_ca) if settings.proxy_ca else None, kit)
    except ValueError, httpx.InvalidURL:  # Its text could show the password.
        raise InputError(
            "A proxy variable is no URL. Write https_proxy=http://USER:PASSWORD@HOST:PORT."
        ) from None


def proxy_for(address: str) -> str | None:
    """Its host and port, without the login."""
    proxies = urllib.request.getproxies()
    if urllib.request.proxy_bypass(split_address(address)[0]) or not (
        url := proxies.get("https") or proxies.get("all")
    ):
        return None
    return urlsplit(url if "://" in url else f"//{url}").netloc.rpartition("@")[2]


def explain(error: httpx.HTTPError | ValueError, address: str) -> tuple[str, bool]:
    """What went wrong, and whether it is a refusal, which waiting long will not cure."""
    server, proxy = f"The server at {address}", proxy_for(address)
    cause = str(error).rstrip(".") or "no answer"
    if isinstance(error, httpx.HTTPStatusError):
        return _explain_status(error, server, proxy)
    if isinstance(error, ValueError):
        return f"Something other than the server answers at {address}.", False
    if "CERTIFICATE_VERIFY_FAILED" in cause:
        advice = " If a proxy here inspects TLS, and you trust it, give its CA with --proxy-ca."
        if "mismatch" in cause:
            advice = " With --proxy-ca, the certificate must be for the name that is dialled."
        return f"{server} has no valid certificate of this federation.{advice}", True
    if isinstance(error, httpx.ProxyError):
        if cause.startswith("407"):
            return (
                f"The proxy at {proxy} refuses the login. Give it as https_proxy=http://USER:PASSWORD@{proxy}.",
                True,
            )
        if cause.startswith("403"):
            return f"The proxy at {proxy} forbids {address}. Have its host and port allowed there.", True
        return f"The proxy at {proxy} cannot reach {address} ({cause}).", False
    way = f"through the proxy at {proxy}" if proxy else "directly, as no https_proxy applies"
    return f"{server} cannot be reached {way} ({cause}).", False


def _explain_status(error: httpx.HTTPStatusError, server: str, proxy: str | None) -> tuple[str, bool]:
    status = error.response.status_code
    if error.response.is_server_error:
        return f"{server} is not ready{', or the proxy does not reach or trust it' * bool(proxy)}.", False
    if not is_login(error.request):
        return f"{server} ended the session.", False
    if status == httpx.codes.UNAUTHORIZED:
        return (
            f"{server} rejects this node's signature. Check this host's clock{_lead(error.response)}.",
            True,
        )
    if status == httpx.codes.PRECONDITION_FAILED:
        return (
            f"{server} does not admit this node: it is not enrolled, is revoked, or is online already.",
            True,
        )
    return f"{server}, or a proxy on the way, answers with HTTP status {status}.", True


def _lead(response: httpx.Response) -> str:
    try:
        seconds = (
            datetime.now(UTC) - parsedate_to_datetime(response.headers.get("date", ""))
        ).total_seconds()
    except ValueError, TypeError:
        return ""
    return f", which is {abs(seconds):,.0f} s {'ahead of' if seconds > 0 else 'behind'} the server's"
