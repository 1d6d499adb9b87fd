"""An HTTP proxy on loopback that delays every request, and answers some with 503."""

import random
import threading
import time
from contextlib import closing, contextmanager
from http import HTTPStatus
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


def read_body(request):
    """Return the body as it was sent, with any chunk framing."""
    if request.headers.get("Transfer-Encoding") != "chunked":
        return request.rfile.read(int(request.headers.get("Content-Length", 0)))
    body = b""
    while True:
        size_line = request.rfile.readline()
        size = int(size_line.partition(b";")[0], 16)
        body += size_line + request.rfile.read(size + len(b"\r\n"))
        if not size:
            return body


@contextmanager
def start_flaky_proxy(upstream_port, delay_s, failure_probability):
    """Yield the proxy's `url`, and its `failure_count` so far."""
    rng = random.Random(0)
    proxy = SimpleNamespace(failure_count=0)

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def forward_request(self):
            body = read_body(self)
            time.sleep(delay_s)
            if rng.random() < failure_probability:
                proxy.failure_count += 1
                self.send_error(HTTPStatus.SERVICE_UNAVAILABLE)
                return
            with closing(HTTPConnection("127.0.0.1", upstream_port)) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))
                response = connection.getresponse()
                data = response.read()
            self.send_response_only(response.status)
            for name, value in response.getheaders():
                if name.lower() != "transfer-encoding":
                    self.send_header(name, value)
            if response.getheader("Content-Length") is None:
                self.send_header("Content-Length", len(data))
            self.end_headers()
            self.wfile.write(data)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward_request

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        proxy.url = f"http://127.0.0.1:{server.server_port}"
        yield proxy
        server.shutdown()
