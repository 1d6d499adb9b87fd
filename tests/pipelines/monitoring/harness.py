"""Local cameras and webhooks, and `watch` running in the test's own process."""

import itertools
import json
import ssl
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

from plumeforge.pipelines.commands.watch import watch
from plumeforge.pipelines.imaging.codecs import encode_jpeg
from plumeforge.pipelines.monitoring.service import WatchService
from tests.support import create_landscape, wait_until

PLUME_BOX = (50, 44, 76, 66)
START_TIME_S = 1_700_000_000
TIMEOUT_S = 30


def create_jpeg(index, has_smoke=True, site=3):
    return encode_jpeg(create_landscape(site, index, PLUME_BOX if has_smoke else None), 95)


def write_frames(directory, indices, has_smoke=True):
    """Write a frame for each of `indices`, named by its time, one a minute."""
    directory.mkdir(parents=True, exist_ok=True)
    for index in indices:
        (directory / get_frame_name(index)).write_bytes(create_jpeg(index, has_smoke))
    return directory


def get_frame_name(index):
    return f"{START_TIME_S + 60 * index}.jpg"


def read_events(output_directory):
    return [json.loads(line) for line in (output_directory / "events.jsonl").read_text().splitlines()]


def list_camera_events(events):
    return sorted((event["camera"], event["event"]) for event in events)


def create_self_signed_context(directory):
    """Return a server's context, with a new certificate for loopback in `directory / "camera.pem"`."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out camera.pem"
    subject = ["-subj", "/CN=camera", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command.split(), *subject], cwd=directory, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / "camera.pem", directory / "key.pem")
    return context


class RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with suppress(ConnectionError):
            self.server.request_handler(self)

    do_POST = do_PUT = do_GET

    def send_reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class LocalServer(ThreadingHTTPServer):
    """Calls `handle_request(request)` for each request, on a free loopback port."""

    def __init__(self, handle_request, ssl_context=None):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.request_handler = handle_request
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"{'https' if ssl_context else 'http'}://{self.host}"
        if ssl_context:
            self.socket = ssl_context.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, client_address):
        pass

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class SmokyCamera:
    """Responds with a new frame of the same plume each time."""

    def __init__(self):
        self.indices = itertools.count()

    def __call__(self, request):
        request.send_reply(200, create_jpeg(next(self.indices)))


class WebhookReceiver:
    """Responds with `status`, and keeps the events that it accepted."""

    def __init__(self, status=204):
        self.status = status
        self.events = []

    def __call__(self, request):
        status = self.status
        if status < 300:
            self.events.append(json.loads(request.body))
        request.send_reply(status)


class RunningWatch:
    """Collects the events of `watch` from a thread. `service` is the WatchService behind the generator."""

    def __init__(self, model, sources, output_directory, **options):
        self.events = []
        self.service = None
        self._error = None
        original_iterate = WatchService.iterate_events

        def capture_service(service):
            self.service = service
            return original_iterate(service)

        self._thread = threading.Thread(
            target=self._collect_events, args=(watch(model, sources, output_directory, **options),)
        )
        with mock.patch.object(WatchService, "iterate_events", capture_service):
            self._thread.start()
            wait_until(lambda: self.service or not self._thread.is_alive(), TIMEOUT_S)
        if self._error:
            raise self._error

    def _collect_events(self, events):
        try:
            for event in events:
                self.events.append(event)
        except InterruptedError:
            pass
        except Exception as error:
            self._error = error

    def list_events(self, kind, camera=None):
        return [event for event in self.events if event["event"] == kind and camera in (None, event["camera"])]

    def wait_for_event(self, kind, camera=None, count=1):
        wait_until(lambda: len(self.list_events(kind, camera)) >= count or self._error, TIMEOUT_S)
        assert self._error is None
        return self.list_events(kind, camera)[count - 1]

    def count_judged_frames(self):
        return sum(status.judged_count for status in self.service.health.list_statuses())

    def wait_for_frames(self, count):
        wait_until(lambda: self.count_judged_frames() >= count, TIMEOUT_S)

    def stop(self):
        self.service._messages.put(InterruptedError())
        self._thread.join()
        assert self._error is None

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()
