"""`watch` as a process, under SIGKILL and with a disk that takes no more data."""

import json
import random
import resource
import socket
import subprocess
import threading
import time
from collections import defaultdict
from contextlib import contextmanager

import pytest

from plumeforge import InputError, watch
from plumeforge.pipelines.monitoring.events import create_event
from plumeforge.pipelines.monitoring.journal import UNLOGGED_COLLECTION
from plumeforge.pipelines.monitoring.store import Change, StateStore
from tests.pipelines.monitoring.harness import (
    START_TIME_S,
    TIMEOUT_S,
    WebhookReceiver,
    list_camera_events,
    read_events,
    write_frames,
)
from tests.support import build_command, build_environment, wait_until

# A fire is three smoky frames, the fewest that alarm. Two hours then pass, after which the next is a new fire.
SMOKY_FRAME_COUNT = 3
FIRE_SPACING_MINUTES = 120


@contextmanager
def start_process(*arguments, **variables):
    """Yield a `watch` process once it has listed its first camera. It is killed at the end."""
    command = build_command("watch", *arguments)
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=build_environment(**variables), text=True, **streams) as process:
        try:
            assert "threshold" in process.stderr.readline()
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("camera_count", "fires_per_camera"), [(3, 4), pytest.param(4, 25, marks=pytest.mark.slow)], ids=["12", "100"]
)
def test_each_fire_is_delivered_under_one_id_despite_sigkill(
    model, tmp_path, start_server, camera_count, fires_per_camera
):
    rng = random.Random(0)
    cameras = [write_frames(tmp_path / f"camera{index}", []) for index in range(camera_count)]
    attempted_ids = defaultdict(set)
    delivered = set()
    is_faulty = threading.Event()
    is_faulty.set()

    def respond_unreliably(request):
        event = json.loads(request.body)
        fault = rng.choice(["error", "disconnect", "stall", None]) if is_faulty.is_set() else None
        if event["event"] == "alarm":
            fire = (event["camera"], (event["time"] - START_TIME_S) // (60 * FIRE_SPACING_MINUTES))
            attempted_ids[fire].add(event["id"])
            if fault is None:
                delivered.add(fire)
        if fault == "stall":
            time.sleep(0.5)
        if fault != "disconnect":
            request.send_reply(503 if fault else 204)

    def upload_fires():
        for fire_index in range(fires_per_camera):
            for frame_index in range(-1, SMOKY_FRAME_COUNT):
                for camera in cameras:
                    write_frames(camera, [fire_index * FIRE_SPACING_MINUTES + 1 + frame_index], frame_index >= 0)
                time.sleep(rng.uniform(0, 0.8))

    stalled_camera = start_server(lambda request: time.sleep(20))
    webhook = start_server(respond_unreliably)
    arguments = [model, *cameras, stalled_camera.url, "--out", tmp_path / "out", "--webhook", webhook.url]
    uploader = threading.Thread(target=upload_fires)
    uploader.start()
    kill_count = 0
    while uploader.is_alive() or kill_count < 3:
        with start_process(*arguments):
            time.sleep(rng.choice([0.1, 1.0]) * rng.random())
        kill_count += 1
    is_faulty.clear()
    fire_count = camera_count * fires_per_camera
    with start_process(*arguments):
        wait_until(lambda: len(delivered) == fire_count, TIMEOUT_S)
        wait_until(lambda: (tmp_path / "out/events.jsonl").read_text().count('"alarm"') >= fire_count, TIMEOUT_S)

    print(f"{kill_count} kills")
    assert all(len(ids) == 1 for ids in attempted_ids.values())
    logged_ids = [event["id"] for event in read_events(tmp_path / "out") if event["event"] == "alarm"]
    assert sorted(logged_ids) == sorted(set.union(*attempted_ids.values()))


def test_full_disk_loses_no_alarm_and_systemd_is_pinged(model, tmp_path, start_server):
    receiver = WebhookReceiver()
    frames = write_frames(tmp_path / "north", [])
    arguments = [model, frames, "--out", tmp_path / "out", "--webhook", start_server(receiver).url]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
        notify_socket.bind(str(tmp_path / "notify"))
        notify_socket.settimeout(TIMEOUT_S)
        with start_process(*arguments, NOTIFY_SOCKET=tmp_path / "notify", WATCHDOG_USEC=60_000_000) as process:
            assert notify_socket.recv(100) == b"WATCHDOG=1"
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (10, limits[1]))  # Every write to a file now fails.
            write_frames(frames, range(3))
            wait_until(lambda: len(receiver.events) == 2, TIMEOUT_S)
            assert list_camera_events(receiver.events) == [("", "error"), ("north", "alarm")]
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, limits)
            wait_until(lambda: (tmp_path / "out/events.jsonl").read_text().count("\n") == 2, TIMEOUT_S)
            process.terminate()
            assert process.wait(TIMEOUT_S) == 130
    assert list(watch(model, frames, tmp_path / "out", once=True)) == []
    assert list_camera_events(read_events(tmp_path / "out")) == [("", "error"), ("north", "alarm")]


def test_interrupted_append_is_completed_without_a_duplicate(model, tmp_path):
    frames = write_frames(tmp_path / "north", [0])
    list(watch(model, frames, tmp_path / "out", once=True))
    events = [create_event("dark", "north", time_s) for time_s in (1, 2)]
    lines = [json.dumps(event).encode() + b"\n" for event in events]
    store = StateStore(tmp_path / "out")
    store.write_changes(Change(UNLOGGED_COLLECTION, str(index), line) for index, line in enumerate(lines))
    store.close()
    (tmp_path / "out/events.jsonl").write_bytes(lines[0] + lines[1][:20])
    list(watch(model, frames, tmp_path / "out", once=True))
    assert read_events(tmp_path / "out") == events


def test_damaged_state_is_moved_aside(model, tmp_path, caplog):
    frames = write_frames(tmp_path / "north", range(3))
    (alarm,) = watch(model, frames, tmp_path / "out", once=True)
    (tmp_path / "out/state.db").write_bytes(b"not a database" * 100)
    assert list(watch(model, frames, tmp_path / "out", once=True)) == [alarm]
    assert "state.damaged" in caplog.text


def test_second_watch_on_one_output_directory_is_refused(start_watch, model, tmp_path):
    frames = write_frames(tmp_path / "north", [0])
    list(watch(model, frames, tmp_path / "out", once=True))
    start_watch(frames)
    with pytest.raises(InputError, match="in use by another `watch`"):
        list(watch(model, frames, tmp_path / "out", once=True))
