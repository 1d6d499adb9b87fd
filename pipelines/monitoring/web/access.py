"""Who may use the review page: this machine or the holder of the token, and never another site's page."""

import base64
import ipaddress
import secrets
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp

TOKEN_VARIABLE = "PLUMEFORGE_WATCH_TOKEN"
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def is_loopback_host(host: str) -> bool:
    """Return whether `host`, a name or an address, is this machine by definition, without a DNS lookup."""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


class AccessMiddleware(BaseHTTPMiddleware):
    def __init__(self, app: ASGIApp, token: str | None) -> None:
        super().__init__(app)
        self._token = token

    async def dispatch(self, request: Request, call_next: RequestResponseEndpoint) -> Response:
        response = self._find_refusal(request) or await call_next(request)
        response.headers.update(SECURITY_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    def _find_refusal(self, request: Request) -> Response | None:
        if _is_cross_site(request):
            return PlainTextResponse("Cross-site requests are refused.", 403)
        if self._token is None:
            # Another host name means a reverse proxy, or a site whose DNS record points at loopback.
            if not is_loopback_host(_get_host_name(request)):
                return PlainTextResponse(f"Set {TOKEN_VARIABLE} to use another host name than localhost.", 403)
        elif request.scope["path"] != "/healthz" and not secrets.compare_digest(
            _get_presented_token(request), self._token.encode()
        ):
            challenge = {"WWW-Authenticate": 'Basic realm="Plumeforge", charset="UTF-8"'}
            return PlainTextResponse("Give the token as the password, with any user name.", 401, challenge)
        return None


def _get_host_name(request: Request) -> str:
    with suppress(ValueError):
        return urlsplit(f"//{request.headers.get('Host', '')}").hostname or ""
    return ""


def _is_cross_site(request: Request) -> bool:
    if request.method == "GET" and request.scope["path"] == "/":  # A link in a chat or a dashboard may open the page.
        return False
    if "Sec-Fetch-Site" in request.headers:
        return request.headers["Sec-Fetch-Site"] not in ("same-origin", "none")
    # Browsers send Sec-Fetch-Site only to HTTPS and loopback.
    origin = request.headers.get("Origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("Host")


def _get_presented_token(request: Request) -> bytes:
    """Return the Bearer token, or the password of Basic authentication."""
    scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(credentials).partition(b":")[2]
    return credentials.encode("latin-1") if scheme.lower() == "bearer" else b""
