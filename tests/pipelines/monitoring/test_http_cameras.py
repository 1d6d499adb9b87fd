import hashlib
import itertools
import json
import socket
import subprocess
import threading
import time
from urllib.request import parse_http_list, parse_keqv_list

import pytest

from plumeforge import watch
from plumeforge.pipelines.monitoring import http_client, scheduler
from plumeforge.pipelines.serving.inference import Predictor
from tests.pipelines.monitoring.harness import (
    SmokyCamera,
    WebhookReceiver,
    create_jpeg,
    create_self_signed_context,
    list_camera_events,
)

BASIC_ANN_HUNTER2 = "Basic YW5uOmh1bnRlcjI="


def fetch_once(model, tmp_path, **entry):
    """Return the one event of a cameras file's `entry`: an alarm if its smoky frame was fetched."""
    (tmp_path / "cameras.yaml").write_text(json.dumps({"cameras": {"peak": entry}}))
    output_directory = tmp_path / f"out{len(list(tmp_path.glob('out*')))}"
    (event,) = watch(model, out=output_directory, cameras=tmp_path / "cameras.yaml", confirm=(1, 1), once=True)
    return event


def compute_md5(*parts):
    return hashlib.md5(":".join(parts).encode()).hexdigest()


def test_camera_dies_revives_and_alarms_to_a_webhook(model, tmp_path, start_server):
    is_up = threading.Event()
    camera = SmokyCamera()
    receiver = WebhookReceiver()

    def handle_request(request):
        is_authorized = request.headers["Authorization"] == BASIC_ANN_HUNTER2
        return camera(request) if is_up.is_set() and is_authorized else request.send_reply(503)

    source = f"http://ann:hunter2@{start_server(handle_request).host}/now.jpg?key=hunter2"
    events = watch(model, source, tmp_path, webhook=start_server(receiver).url, every_s=0.1, dead_after_s=1)
    seen = [next(events)]
    is_up.set()
    seen += [next(events), next(events)]
    events.close()
    assert [event["event"] for event in seen] == ["dead", "alive", "alarm"]
    assert seen[0]["cause"] == "HTTP 503 Service Unavailable"
    assert receiver.events == seen


def test_default_interval_is_one_minute(start_watch, start_server):
    running = start_watch(start_server(SmokyCamera()).url)
    running.wait_for_frames(1)
    assert running.service.health.list_statuses()[0].interval_s == 60


def test_digest_camera_behind_a_redirect_never_receives_the_password(model, tmp_path, start_server):
    authorizations = []

    def handle_request(request):
        if request.path == "/old":
            return request.send_reply(302, Location="/snapshot?channel=1")
        scheme, _, parameters = request.headers.get("Authorization", "").partition(" ")
        authorizations.append(scheme)
        if scheme == "Digest":
            fields = parse_keqv_list(parse_http_list(parameters))
            secret = compute_md5("ann", "camera", "p/w#?")
            expected = compute_md5(
                secret, "n1", fields["nc"], fields["cnonce"], "auth", compute_md5("GET", request.path)
            )
            if fields["response"] == expected:
                return request.send_reply(200, create_jpeg(0))
        return request.send_reply(401, WWW_Authenticate='Digest realm="camera", nonce="n1", qop="auth"')

    url = f"{start_server(handle_request).url}/old"
    assert fetch_once(model, tmp_path, source=url, username="ann", password="p/w#?")["event"] == "alarm"
    assert fetch_once(model, tmp_path, source=url, username="ann", password="wrong")["cause"] == "HTTP 401 Unauthorized"
    assert set(authorizations) == {"", "Digest"}


def test_credentials_do_not_follow_a_redirect_to_another_origin(model, tmp_path, start_server):
    authorizations = []

    def send_challenge(request):
        authorizations.append(request.headers["Authorization"])
        request.send_reply(401, WWW_Authenticate='Basic realm="other"')

    other = start_server(send_challenge)
    camera = start_server(lambda request: request.send_reply(302, Location=other.url))
    assert fetch_once(model, tmp_path, source=f"http://ann:hunter2@{camera.host}/")["event"] == "dead"
    assert authorizations == [None]


@pytest.mark.parametrize("has_length", [True, False])
def test_mjpeg_stream_alarms_on_one_connection(start_watch, start_server, has_length):
    connections = []

    def stream_frames(request):
        connections.append(request)
        request.send_reply(200, Content_Type="multipart/x-mixed-replace; boundary=--frame")
        for index in itertools.count():
            image = create_jpeg(index)
            length = f"Content-Length: {len(image)}\r\n" if has_length else ""
            request.wfile.write(f"--frame\r\nContent-Type: image/jpeg\r\n{length}\r\n".encode() + image + b"\r\n")
            time.sleep(0.02)

    start_watch(start_server(stream_frames).url, every_s=0.1).wait_for_event("alarm")
    assert len(connections) == 1


def test_self_signed_camera_needs_its_ca_or_fingerprint(model, tmp_path, start_server):
    context = create_self_signed_context(tmp_path)
    command = "openssl x509 -in camera.pem -noout -fingerprint -sha256"
    fingerprint = subprocess.check_output(command.split(), cwd=tmp_path, text=True)
    camera = SmokyCamera()
    url = start_server(camera, context).url

    assert fetch_once(model, tmp_path, source=url)["cause"] == "TLS failed: self-signed certificate"
    assert "TLS failed: the certificate's" in fetch_once(model, tmp_path, source=url, fingerprint="0" * 64)["cause"]
    assert next(camera.indices) == 0
    assert fetch_once(model, tmp_path, source=url, ca_file="camera.pem")["event"] == "alarm"
    assert fetch_once(model, tmp_path, source=url, fingerprint=fingerprint)["event"] == "alarm"


def test_401_and_dns_failures_are_reported_at_once(start_watch, start_server, monkeypatch):
    locked_url = start_server(lambda request: request.send_reply(401)).url
    resolve_address = socket.getaddrinfo

    def resolve_loopback_only(host, *arguments, **options):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return resolve_address(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)
    running = start_watch(f"locked={locked_url}", "typo=http://caméra.invalid/")
    assert running.wait_for_event("dead", "locked")["cause"] == "HTTP 401 Unauthorized"
    assert running.wait_for_event("dead", "typo")["cause"] == "DNS lookup failed: Name or service not known"


def test_non_ascii_path_is_fetched(model, tmp_path, start_server):
    server = start_server(lambda request: request.send_reply(200 if request.path == "/%C3%A9" else 404, create_jpeg(0)))
    assert fetch_once(model, tmp_path, source=f"{server.url}/é")["event"] == "alarm"


def test_response_that_trickles_hits_the_overall_timeout(model, tmp_path, start_server, monkeypatch):
    def trickle_header(request):
        request.wfile.write(b"HTTP/1.0 200 OK\r\nX-Slow: ")
        while True:
            request.wfile.write(b"x")
            time.sleep(0.05)

    monkeypatch.setattr(http_client, "REQUEST_TIMEOUT_S", 0.4)
    event = fetch_once(model, tmp_path, source=start_server(trickle_header).url)
    assert event["cause"] == "no complete response within 0.4 s"


def test_frozen_camera_and_login_page_are_dead_with_their_causes(start_watch, start_server):
    counter = itertools.count()
    frozen = start_server(lambda request: request.send_reply(200, create_jpeg(0)))
    login = start_server(lambda request: request.send_reply(200, b"<html>%d" % next(counter)))
    running = start_watch(f"frozen={frozen.url}", f"login={login.url}", every_s=0.1, dead_after_s=1)
    assert running.wait_for_event("dead", "frozen")["cause"] == "the picture is frozen"
    assert running.wait_for_event("dead", "login")["cause"] == "not a readable image"
    assert len(running.events) == 2


def test_overload_is_an_event_and_makes_no_camera_dead(start_watch, start_server, monkeypatch):
    find_candidates = Predictor.find_raw_candidates

    def find_slowly(*arguments, **options):
        time.sleep(0.3)
        return find_candidates(*arguments, **options)

    monkeypatch.setattr(Predictor, "find_raw_candidates", find_slowly)
    monkeypatch.setattr(scheduler, "MIN_OVERLOAD_DURATION_S", 0.5)
    url = start_server(SmokyCamera()).url
    cameras = [f"camera{index}" for index in range(6)]
    running = start_watch(*(f"{name}={url}" for name in cameras), every_s=0.3, dead_after_s=1.5, confirm=(2, 2))
    running.wait_for_event("alarm", count=len(cameras))
    assert list_camera_events(running.events) == [("", "overload"), *((name, "alarm") for name in cameras)]


@pytest.mark.parametrize(
    "template",
    [
        "http://ann:hunter2@{}/now.jpg",
        "http://ann:hun/ter2@{}/now.jpg",
        "http://ann:hun#ter2@{}/now.jpg",
        "http://ann:42?hunter2@{}/now.jpg",
        "http://ann:hun@ter2/x@{}/now.jpg",
        "http://{}/user=ann&password=hunter2&channel=1.jpg",
        "http://{}/now.jpg?token=hunter2",
    ],
)
def test_no_password_reaches_any_output(model, tmp_path, start_server, caplog, template):
    receiver = WebhookReceiver()
    failing = start_server(lambda request: request.wfile.write(request.raw_requestline + b"\r\n\r\n"))
    camera = start_server(SmokyCamera())
    sources = [template.format(camera.host), template.format(failing.host)]
    webhook = template.format(start_server(receiver).host)
    with caplog.at_level("INFO"):
        events = list(watch(model, sources, tmp_path, webhook=webhook, confirm=(1, 1), once=True))
    assert list_camera_events(receiver.events) == sorted([(camera.host, "alarm"), (failing.host, "dead")])
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    outputs = [caplog.text, json.dumps(events), *(str(path.relative_to(tmp_path)) for path in files)]
    assert not any("ter2" in output for output in outputs)
    assert not any(b"ter2" in path.read_bytes() for path in files if path.suffix != ".jpg")
