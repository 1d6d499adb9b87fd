import itertools
import json
import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager

import av
import pytest

from plumeforge import watch
from tests.pipelines.monitoring.harness import PLUME_BOX, TIMEOUT_S, SmokyCamera, create_self_signed_context
from tests.support import create_landscape, find_free_port, is_port_open, wait_until

FRAME_RATE = 10


@pytest.fixture
def rtsp_host(tmp_path):
    """Start mediamtx on loopback. Reading requires ann's password, by Digest authentication."""
    if not shutil.which("mediamtx"):
        pytest.skip("needs mediamtx")
    port = find_free_port()
    settings = {
        "rtspAddress": f"127.0.0.1:{port}",
        "rtspTransports": ["tcp"],
        "rtspAuthMethods": ["digest"],
        "authInternalUsers": [
            {"user": "publisher", "pass": "publisher", "permissions": [{"action": "publish"}]},
            {"user": "ann", "pass": "hun#ter2", "permissions": [{"action": "read"}]},
        ],
        "paths": {"live": {}},
        **dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False),
    }
    (tmp_path / "server.yml").write_text(json.dumps(settings))
    with subprocess.Popen(["mediamtx", "server.yml"], cwd=tmp_path) as server:
        try:
            wait_until(lambda: is_port_open(port), TIMEOUT_S)
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()


@contextmanager
def publish_stream(host, box):
    """Publish an H.264 stream in real time, with a keyframe each half second."""
    stop_event = threading.Event()
    container = av.open(f"rtsp://publisher:publisher@{host}/live", "w", "rtsp", options={"rtsp_transport": "tcp"})
    options = {"g": str(FRAME_RATE // 2), "crf": "10", "tune": "zerolatency"}
    stream = container.add_stream("libx264", FRAME_RATE, options, width=128, height=96)
    container.start_encoding()

    def encode_frames():
        for index in itertools.count():
            container.mux(stream.encode(av.VideoFrame.from_ndarray(create_landscape(3, index, box), "rgb24")))
            if stop_event.wait(1 / FRAME_RATE):
                return

    thread = threading.Thread(target=encode_frames)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
        container.close()


def test_camera_that_refuses_connections_is_dead(model, tmp_path, capfd, caplog):
    (event,) = watch(model, f"peak=rtsp://ann:hunter2@127.0.0.1:{find_free_port()}/live", tmp_path, once=True)
    assert (event["event"], event["cause"]) == ("dead", "RTSP failed: Connection refused")
    assert "hunter2" not in capfd.readouterr().err + caplog.text


def test_untrusted_certificate_is_named_and_ca_file_gets_past_it(model, tmp_path, start_server):
    server = start_server(SmokyCamera(), create_self_signed_context(tmp_path))
    url = f"rtsps://{server.host}/live"
    cameras = {"untrusted": {"source": url}, "trusted": {"source": url, "ca_file": "camera.pem"}}
    (tmp_path / "cameras.yaml").write_text(json.dumps({"cameras": cameras}))
    events = watch(model, out=tmp_path / "out", cameras=tmp_path / "cameras.yaml", once=True)
    causes = {event["camera"]: event["cause"] for event in events}
    assert causes["untrusted"] == "TLS failed: self-signed certificate"
    assert causes["trusted"].startswith("RTSP failed")  # The server behind the handshake speaks HTTP.


def test_silent_cameras_do_not_delay_another(start_watch, start_server, exit_stack, caplog):
    listener = exit_stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    listener.settimeout(TIMEOUT_S)
    silent_sources = [f"silent{index}=rtsp://127.0.0.1:{listener.getsockname()[1]}/live" for index in range(3)]
    running = start_watch(*silent_sources, start_server(SmokyCamera()).url, every_s=0.05)
    connections = [listener.accept()[0] for _ in silent_sources]
    running.wait_for_event("alarm")
    assert "no response" not in caplog.text  # All three were connected, and still waiting, at the alarm.
    for connection in [*connections, listener]:
        connection.close()


def test_stream_that_drops_is_reconnected(start_watch, rtsp_host):
    with publish_stream(rtsp_host, None):
        running = start_watch(f"peak=rtsp://ann:hun#ter2@{rtsp_host}/live", every_s=0.2, dead_after_s=3)
        running.wait_for_frames(2)
    running.wait_for_event("dead")
    with publish_stream(rtsp_host, PLUME_BOX):
        running.wait_for_event("alarm")
    assert [event["event"] for event in running.events] == ["dead", "alive", "alarm"]


def test_one_keyframe_is_judged_and_a_wrong_password_is_reported_at_once(start_watch, rtsp_host):
    with publish_stream(rtsp_host, PLUME_BOX):
        sources = [f"good=rtsp://ann:hun#ter2@{rtsp_host}/live", f"bad=rtsp://ann:wrong@{rtsp_host}/live"]
        running = start_watch(*sources, confirm=(1, 1))
        running.wait_for_event("alarm", "good")
        assert "401" in running.wait_for_event("dead", "bad")["cause"]
