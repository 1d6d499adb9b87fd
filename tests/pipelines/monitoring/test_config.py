import pytest

from plumeforge import InputError, watch
from plumeforge.pipelines.datasets.options import ReadOptions
from plumeforge.pipelines.monitoring.cameras_file import CamerasFile
from plumeforge.pipelines.monitoring.config import parse_source_arguments
from plumeforge.pipelines.monitoring.urls import parse_url
from tests.pipelines.monitoring.harness import TIMEOUT_S, WebhookReceiver, list_camera_events, write_frames
from tests.support import wait_until


@pytest.mark.parametrize(
    ("url", "password", "host", "target"),
    [
        ("http://ann:a%2Fb@cam/x?y=1", "a/b", "cam", "/x?y=1"),
        ("http://ann:a/b#c?d@cam", "a/b#c?d", "cam", ""),
        ("http://ann:a@b/c@cam.local:81/x", "a@b/c", "cam.local:81", "/x"),
        ("http://ann:123/4@10.0.0.5", "123/4", "10.0.0.5", ""),
        ("http://ann:pw@[::1]:81/x", "pw", "[::1]:81", "/x"),
        ("http://ann:pw@cam/image@2x.jpg", "pw", "cam", "/image@2x.jpg"),
        ("http://cam:81/x?user=ann@example.org", "", "cam:81", "/x?user=ann@example.org"),
        ("http://cam/user=ann&password=a#b", "", "cam", "/user=ann&password=a%23b"),
    ],
)
def test_url_is_split_at_the_right_at_sign(url, password, host, target):
    parsed = parse_url(url, ("http",), "source")
    assert (parsed.password, parsed.host, parsed.target) == (password, host, target)


def test_unnamed_urls_of_one_host_get_distinct_names():
    sources = parse_source_arguments(["rtsp://nvr/1", "gate=rtsp://nvr/2", "rtsp://nvr/3"], None, ReadOptions())
    assert [source.name for source in sources] == ["nvr", "gate", "nvr-2"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sources": ["rtps://ann:hunter2@cam/live"]}, "source 1 must be a URL that starts with"),
        ({"sources": ["ann:hunter2@cam/live"]}, "source 1: not a directory"),
        ({"sources": ["http://ann:hunter2"]}, "source 1 has an invalid host or port"),
        ({"sources": ["missing"]}, "missing: not a directory"),
        ({"sources": []}, "give a SOURCE"),
        ({"sources": ["a=.", "a=.."]}, "two sources have the name 'a'"),
        ({"webhook": "ftp://hunter2"}, "--webhook must be a URL"),
        ({"ignore": ["0,0,640,480"]}, "--ignore 0,0,640,480: expected"),
        ({"confirm": (0, 5)}, "got N=0, M=5"),
        ({"every_s": float("nan")}, "--every must be above 0"),
        ({"listen": "0.0.0.0:0"}, "requires a token in PLUMEFORGE_WATCH_TOKEN"),
        ({"listen": "http"}, r"expected \[HOST:\]PORT"),
    ],
)
def test_invalid_argument_is_rejected_before_any_output(model, tmp_path, options, message):
    with pytest.raises(InputError, match=message) as raised:
        next(watch(model, **{"sources": tmp_path, "out": tmp_path / "out"} | options))
    assert "hunter2" not in str(raised.value)
    assert not (tmp_path / "out").exists()


def test_file_reads_secrets_as_text(tmp_path, monkeypatch):
    monkeypatch.setenv("PEAK_PASSWORD", "a#b: ${c}")
    (tmp_path / "cameras.yaml").write_text(
        "\ufeffcameras:\r\n"
        "  no: {source: rtsp://cam/1, username: ann, password: 0123}\r\n"
        "  peak:\r\n    source: rtsp://cam/2\r\n    username: ann\r\n    password: ${PEAK_PASSWORD}\r\n"
        "  007: uploads\r\n"
    )
    first, second, third = CamerasFile(tmp_path / "cameras.yaml").load_config().sources
    assert (first.name, first.location.password) == ("no", "0123")
    assert second.location.password == "a#b: ${c}"
    assert (third.name, third.location) == ("007", tmp_path / "uploads")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cameras:\n  a: x\n  a: y", "line 3: the key 'a' is repeated"),
        ("cameras:\n  a: rtsp://ann:${NOT_SET}@cam", "line 2: the environment variable NOT_SET is not set"),
        ("cameras:\n  a: {source: x, pasword: hunter2}", "cameras.a.pasword: Extra inputs"),
        ("cameras:\n  a: {source: x, threshold: 80}", "cameras.a.threshold: Input should be less than 1"),
        ("cameras:\n  a: {source: x, ignore: [[0, 0, 9, 9]]}", "cameras.a: an ignore region requires"),
        ("cameras:\n  a: {source: 'rtsp://cam', password: hunter2}", "cameras.a: password requires username"),
        ("cameras:\n  a:\n    password: *hunter2", "line 3: undefined alias"),
        ("cameras:\n  a:\n    password: !hunter2", "line 3: a value that starts with ! must be quoted"),
        ("cameras:\n  a:\n    password: &hunter2", "cameras.a.password: String should have at least 1"),
        ("cameras:\n  a:\n    password: 'hunter2", "line 3"),
        ("- a", "top level"),
    ],
)
def test_invalid_file_is_rejected_without_quoting_a_value(tmp_path, text, message):
    (tmp_path / "cameras.yaml").write_text(text)
    with pytest.raises(InputError, match=f"cameras.yaml: {message}") as raised:
        CamerasFile(tmp_path / "cameras.yaml").load_config()
    assert "hunter2" not in str(raised.value)


def test_file_is_reloaded_and_an_invalid_one_changes_nothing(start_watch, start_server, tmp_path):
    path = tmp_path / "cameras.yaml"
    write_frames(tmp_path / "north", range(3))
    path.write_text("cameras:\n  north: {source: north, ignore: [[0, 0, 1, 1]]}\n  old: old")
    running = start_watch(cameras=path)
    running.wait_for_frames(3)
    assert "No such file" in running.wait_for_event("dead", "old")["cause"]

    path.write_text("cameras: [")
    assert "previous settings" in running.wait_for_event("error")["cause"]
    write_frames(tmp_path / "north", [3])
    running.wait_for_frames(4)

    receiver = WebhookReceiver()
    write_frames(tmp_path / "uploads/east", range(3))
    write_frames(tmp_path / "uploads/strict", range(3))
    path.write_text(
        f"cameras:\n  north: north\n  strict: {{threshold: 0.9999}}\n"
        f"directories: uploads\nwebhook: {start_server(receiver).url}"
    )
    running.wait_for_frames(10)
    write_frames(tmp_path / "north", range(4, 7))
    wait_until(lambda: len(receiver.events) == 2, TIMEOUT_S)
    assert list_camera_events(receiver.events) == [("east", "alarm"), ("north", "alarm")]
    assert {status.name for status in running.service.health.list_statuses()} == {"north", "east", "strict"}
    assert running.service.list_faults() == []
