"""What HTTP cameras and webhooks share: TLS, redirects, and failures in words that hold no secret."""

import hashlib
import logging
import socket
import ssl
from collections.abc import Callable
from functools import cache
from pathlib import Path

import httpx

from plumeforge import __version__

REQUEST_TIMEOUT_S = 10.0
MAX_REDIRECT_COUNT = 5

# httpx logs every URL at INFO, with its path and query.
logging.getLogger("httpx").setLevel(logging.WARNING)


@cache
def create_ssl_context(ca_file: Path | None = None, fingerprint: str | None = None) -> ssl.SSLContext:
    """Return a context that trusts the certificate with SHA-256 `fingerprint`, or `ca_file`, or the system's CAs."""
    context = ssl.create_default_context(cafile=ca_file)
    if ca_file:
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Cameras' certificates lack the extensions that it demands.
    if fingerprint:

        class PinnedSslObject(ssl.SSLObject):
            def do_handshake(self) -> None:
                super().do_handshake()
                actual = hashlib.sha256(self.getpeercert(binary_form=True) or b"").hexdigest()
                if actual != fingerprint:
                    raise ssl.SSLError(ssl.SSL_ERROR_SSL, f"the certificate's fingerprint is {actual}")

        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        context.sslobject_class = PinnedSslObject
    return context


def create_client(ssl_context: ssl.SSLContext) -> httpx.AsyncClient:
    """Return a client without per-read timeouts, which trickled bytes would defeat. The caller sets one overall."""
    return httpx.AsyncClient(verify=ssl_context, timeout=None, headers={"User-Agent": f"plumeforge/{__version__}"})


async def send_with_redirects(
    client: httpx.AsyncClient,
    url: str,
    build_request: Callable[[httpx.URL], httpx.Request],
    auth: httpx.Auth | None,
    redirect_statuses: tuple[int, ...],
) -> httpx.Response:
    """Return the streamed response at the end of any redirects, with the same method and body at every step.

    httpx's own redirects turn a POST into a GET, and sign only the first URL for Digest authentication. `auth` goes
    only to the origin of `url`, or to its upgrade to HTTPS, and no redirect leads from HTTPS to HTTP.
    """
    first_url = current_url = httpx.URL(url)
    for _ in range(MAX_REDIRECT_COUNT + 1):
        is_same_port = current_url.port == first_url.port
        is_upgrade = (first_url.scheme, current_url.scheme) == ("http", "https")
        is_trusted = current_url.host == first_url.host and (is_same_port or is_upgrade)
        response = await client.send(build_request(current_url), auth=auth if is_trusted else None, stream=True)
        if response.next_request is None or response.status_code not in redirect_statuses:
            return response
        next_url = response.next_request.url
        if (current_url.scheme, next_url.scheme) == ("https", "http"):
            return response
        await response.aclose()
        current_url = next_url
    raise httpx.TooManyRedirects(f"more than {MAX_REDIRECT_COUNT} redirects")


def describe_status(status_code: int) -> str:
    """Return text such as `HTTP 401 Unauthorized`. The server's own phrase could repeat the URL."""
    return f"HTTP {status_code} {httpx.codes.get_reason_phrase(status_code)}".strip()


def describe_request_error(error: BaseException) -> tuple[str, bool]:
    """Return the cause of a failed request, and whether it lasts until the configuration changes."""
    if isinstance(error, TimeoutError):
        return f"no complete response within {REQUEST_TIMEOUT_S:g} s", False
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, socket.gaierror):
            return f"DNS lookup failed: {cause.strerror}", True
        if isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLWantReadError | ssl.SSLEOFError):
            return f"TLS failed: {getattr(cause, 'verify_message', None) or cause.strerror}", True
        if isinstance(cause, ConnectionError):
            return "connection refused" if isinstance(cause, ConnectionRefusedError) else "connection lost", False
        cause = cause.__cause__ or cause.__context__
    if isinstance(error, httpx.ProtocolError):  # Its message quotes the bytes on the wire.
        return "invalid or incomplete HTTP response", False
    return f"{type(error).__name__}: {error}".removesuffix(": "), isinstance(error, httpx.InvalidURL)
