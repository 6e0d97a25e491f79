"""Who may talk to a server: programs on this machine, or holders of its token.

A browser on this machine is not trusted, since any page can make it send requests. It gives the
page's origin away in `Origin` and `Sec-Fetch-Site`. A page whose own name has been pointed at
127.0.0.1 (DNS rebinding) passes for the same origin, but gives that name away in `Host`.
"""

from __future__ import annotations

import hmac
import ipaddress
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import lru_cache
from urllib.parse import urlsplit

from aiohttp import web

from oneiro.core.errors import OneiroError, require_range
from oneiro.wire.tokens import TOKEN_VARIABLE, require_sendable

MIN_TOKEN_LENGTH = 16
HEALTH_PATH = "/healthz"

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def is_loopback(host: str) -> bool:
    """Names are not looked up, as whoever owns one decides what it resolves to."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.casefold() == "localhost"


def _token_of_environment() -> str | None:
    return os.environ.get(TOKEN_VARIABLE) or None


@dataclass(frozen=True)
class Address:
    """Where a server listens. Port 0 takes any free one."""

    host: str = "127.0.0.1"
    port: int = 0
    token: str | None = field(default_factory=_token_of_environment, repr=False)
    preferred_port: int | None = None
    """Taken in place of `port` if it is free."""

    def __post_init__(self) -> None:
        require_range(self, "port", low=0, high=65535)
        if self.token is None and not is_loopback(self.host):
            raise OneiroError(
                f"Other machines can reach --host '{self.host}', so it needs a token. Set "
                f"{TOKEN_VARIABLE} to a secret of at least {MIN_TOKEN_LENGTH} characters, here and "
                "for each client."
            )
        if self.token is not None and len(require_sendable(self.token)) < MIN_TOKEN_LENGTH:
            raise OneiroError(f"{TOKEN_VARIABLE} must have at least {MIN_TOKEN_LENGTH} characters.")


def guard(token: str | None, pages: bool = False) -> Callable[..., Awaitable[web.StreamResponse]]:
    """A middleware. With `pages`, a link may lead here, and `?token=` is traded for a cookie."""

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if _from_another_origin(request, pages):
            return refusal(403, "Web pages of another origin may not use this server.")
        if token is None:
            if not _names_loopback(request.headers.get("Host", "localhost")):
                return refusal(403, "Address this server as localhost or 127.0.0.1.")
        elif pages and request.method == "GET" and _same(request.query.get("token", ""), token):
            return _with_cookie(request, token)
        elif request.path != HEALTH_PATH and not _holds(request, token, pages):
            return refusal(401, f"This server needs its token. Set {TOKEN_VARIABLE} to it.")
        return await handler(request)

    return check


def refusal(status: int, message: str) -> web.Response:
    return web.json_response({"ok": False, "error": message}, status=status)


def _from_another_origin(request: web.Request, pages: bool) -> bool:
    origin, headers = request.headers.get("Origin"), request.headers
    if origin is not None and origin not in (f"http://{request.host}", f"https://{request.host}"):
        return True
    if pages and request.method == "GET" and headers.get("Sec-Fetch-Dest") == "document":
        return False
    return headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin")


@lru_cache(maxsize=16)
def _names_loopback(host_header: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host_header}").hostname or "")
    except ValueError:
        return False


def _holds(request: web.Request, token: str, pages: bool) -> bool:
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    if scheme.casefold() in ("bearer", "api-key") and _same(given, token):
        return True
    return pages and _same(request.cookies.get(_cookie_name(request), ""), token)


def _same(given: str, token: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), token.encode())


def _cookie_name(request: web.Request) -> str:
    """Browsers share a host's cookies among its ports, where other servers may have others."""
    port = request.host.rpartition(":")[2]
    return f"oneiro-{port if port.isascii() and port.isdecimal() else 'token'}"


def _with_cookie(request: web.Request, token: str) -> web.Response:
    """Leads to the front page, which takes the token out of the address bar."""
    response = web.Response(status=303, headers={"Location": "/"})
    response.set_cookie(_cookie_name(request), token, httponly=True, samesite="Lax")
    return response
