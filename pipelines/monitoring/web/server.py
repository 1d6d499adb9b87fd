"""The socket and the thread of the review page."""

import logging
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import uvicorn

from plumeforge.errors import InputError
from plumeforge.pipelines.monitoring.service import WatchService
from plumeforge.pipelines.monitoring.web.access import TOKEN_VARIABLE, is_loopback_host
from plumeforge.pipelines.monitoring.web.app import create_app

logger = logging.getLogger(__name__)

DEFAULT_HOST = "127.0.0.1"
MAX_PORT = 65535
MIN_TOKEN_LENGTH = 16
SHUTDOWN_TIMEOUT_S = 2


class Listener(NamedTuple):
    server_socket: socket.socket
    token: str | None
    url: str


@contextmanager
def open_listener(address: str) -> Iterator[Listener]:
    """Bind to `[HOST:]PORT`. Raise InputError if that fails, or if it is not loopback and no token is set."""
    host_text, _, port_text = address.rpartition(":")
    host = host_text.strip("[]") or DEFAULT_HOST
    if not port_text.isdecimal() or int(port_text) > MAX_PORT:
        raise InputError(f"--listen {address}: expected [HOST:]PORT")
    token = os.environ.get(TOKEN_VARIABLE) or None
    if token is None and not is_loopback_host(host):
        raise InputError(f"--listen {address} is open to other machines, so it requires a token in {TOKEN_VARIABLE}")
    if token is not None and len(token) < MIN_TOKEN_LENGTH:
        raise InputError(f"{TOKEN_VARIABLE} requires {MIN_TOKEN_LENGTH} characters or more; try `openssl rand -hex 16`")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        server_socket = socket.create_server((host, int(port_text)), family=family)
    except OSError as error:
        raise InputError(f"--listen {address}: {error.strerror}") from error
    with server_socket:
        yield Listener(server_socket, token, f"http://{host_text or host}:{server_socket.getsockname()[1]}/")


@contextmanager
def serve_review_page(service: WatchService, listener: Listener) -> Iterator[None]:
    """Serve the page of `service` from a thread, until the context exits."""
    config = uvicorn.Config(
        create_app(service, listener.token),
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_S,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener.server_socket],), daemon=True)
    thread.start()
    logger.info("Review page: %s", listener.url)
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
