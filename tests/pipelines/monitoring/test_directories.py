import errno
import json
import os
import threading

import cv2
import numpy as np
import pytest

from plumeforge import InputError, ProcessingError, watch
from plumeforge.pipelines.imaging.codecs import decode_image
from plumeforge.pipelines.monitoring.sources import directory as directory_source
from plumeforge.pipelines.monitoring.sources import file_events
from plumeforge.pipelines.monitoring.sources.scanner import FileCursors, FileSignature, FileVersion
from plumeforge.pipelines.monitoring.store import StateStore
from plumeforge.pipelines.serving.alarm_pipeline import AlarmPipeline
from plumeforge.pipelines.serving.inference import Predictor
from tests.onnx_model import write_onnx_model
from tests.pipelines.monitoring.harness import (
    PLUME_BOX,
    START_TIME_S,
    TIMEOUT_S,
    create_jpeg,
    get_frame_name,
    list_camera_events,
    read_events,
    write_frames,
)
from tests.support import create_landscape, run_command, save_image, wait_until


def write_video(path, images):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"FFV1"), 1, (128, 96))
    for image in images:
        writer.write(image[..., ::-1].copy())
    writer.release()
    return path


@pytest.fixture(params=["file events", "polling"])
def detection_mode(request, monkeypatch):
    def refuse_watch(*arguments, **options):
        raise OSError(errno.ENOSPC, "inotify watch limit reached")

    if request.param == "polling":
        monkeypatch.setattr(file_events.Observer, "schedule", refuse_watch)
    else:
        monkeypatch.setattr(directory_source, "POLL_INTERVAL_S", 3600)


def test_command_follows_directories_and_a_video(model, tmp_path):
    images = [create_landscape(3, index, PLUME_BOX if index >= 2 else None) for index in range(11)]
    cameras = {
        "east": images,
        "masked": images,
        "night": [images[0], images[5] // 12],
        "windy": [images[0], np.roll(images[1], 15, axis=1)],
    }
    for camera, frames in cameras.items():
        for index, frame in reversed(list(enumerate(frames))):
            save_image(frame, tmp_path / f"in/{camera}/{index}.png")
    video = write_video(tmp_path / "clip.avi", images)
    options = ["--out", tmp_path / "out", "--once", "--ignore", "masked=0.3,0.3,0.9,0.9"]
    stdout = run_command("watch", model, tmp_path / "in", video, *options).stdout
    events = [json.loads(line) for line in stdout.splitlines()]
    assert list_camera_events(events) == [("clip", "alarm"), ("east", "alarm"), ("night", "dark"), ("windy", "moved")]
    assert [event["frame"] for event in events if event["camera"] == "east"] == ["east/4.png"]
    assert (tmp_path / "out/events.jsonl").read_text() == stdout
    assert len(list((tmp_path / "out").glob("*.jpg"))) == 2


def test_restart_continues_tracks_and_repeats_no_alarm(model, tmp_path):
    video = write_video(tmp_path / "clip.avi", [create_landscape(3, index, PLUME_BOX) for index in range(4)])
    sources = [write_frames(tmp_path / "north", range(2)), video]
    assert list_camera_events(watch(model, sources, tmp_path / "out", once=True)) == [("clip", "alarm")]
    write_frames(tmp_path / "north", range(2, 5))
    assert [event["frame"] for event in watch(model, sources, tmp_path / "out", once=True)] == [get_frame_name(2)]
    assert list(watch(model, sources, tmp_path / "out", once=True)) == []


def test_restart_warms_the_pipeline_up_with_the_judged_frames(model, tmp_path, monkeypatch):
    list(watch(model, write_frames(tmp_path / "north", range(2)), tmp_path / "out", once=True))
    warm_up_frames = []
    monkeypatch.setattr(AlarmPipeline, "warm_up", lambda pipeline, frames: warm_up_frames.extend(frames))
    list(watch(model, write_frames(tmp_path / "north", [2]), tmp_path / "out", once=True))
    assert [(view_id, frame.time_s) for view_id, frame in warm_up_frames] == [(1, START_TIME_S), (1, START_TIME_S + 60)]
    assert np.array_equal(warm_up_frames[1][1].pixels, decode_image(create_jpeg(1)))


def test_files_that_arrive_together_are_judged_once_each_in_time_order(start_watch, tmp_path, detection_mode):
    running = start_watch(write_frames(tmp_path / "north", [0], has_smoke=False))
    running.wait_for_frames(1)
    write_frames(tmp_path / "north/2023-11-14", [3, 1, 2])
    assert running.wait_for_event("alarm")["frame"] == f"2023-11-14/{get_frame_name(3)}"
    running.stop()
    assert running.count_judged_frames() == 4


def test_file_rewritten_in_place_is_a_new_frame(start_watch, tmp_path, monkeypatch):
    monkeypatch.setattr(file_events.FileEventListener, "on_any_event", lambda listener, event: None)
    (tmp_path / "north").mkdir()
    running = start_watch(tmp_path / "north", every_s=0.02)
    for index in range(3):
        (tmp_path / "north/latest.jpg").write_bytes(create_jpeg(index))
        running.wait_for_frames(index + 1)
    assert running.wait_for_event("alarm")["frame"] == "latest.jpg"


def test_half_written_frame_is_judged_once_it_is_complete(model, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.jpg").write_bytes(create_jpeg(0)[:2000])
    events = watch(model, tmp_path / "in", tmp_path / "out", confirm=(1, 1), every_s=0.05)
    assert next(events)["event"] == "unreadable"
    (tmp_path / "in/a.jpg").write_bytes(create_jpeg(0))
    assert next(events)["event"] == "alarm"
    events.close()


def test_faults_in_one_source_end_no_other(start_watch, tmp_path, caplog):
    faulty = write_frames(tmp_path / "faulty", range(3))
    (faulty / "frames.csv").write_text('file,camera,time\n"unterminated')
    (faulty / "loop").symlink_to(faulty)
    (faulty / "self.jpg").symlink_to("self.jpg")
    (faulty / "damaged.jpg").write_bytes(b"\xff\xd8 not an image")
    os.mkfifo(faulty / "pipe.jpg")
    (tmp_path / "cut.mp4").write_bytes(b"not a video")
    running = start_watch(faulty, tmp_path / "cut.mp4", write_frames(tmp_path / "good", []), every_s=0.05)
    assert running.wait_for_event("unreadable")["frame"] == "damaged.jpg"
    assert "not a readable video" in running.wait_for_event("dead", "cut")["cause"]
    running.wait_for_event("alarm", "faulty")
    write_frames(tmp_path / "good", range(3))
    running.wait_for_event("alarm", "good")
    assert "frames.csv" in caplog.text


def test_unreadable_video_is_an_input_error_after_the_other_sources(model, tmp_path):
    (tmp_path / "cut.mp4").write_bytes(b"not a video")
    with pytest.raises(InputError, match=r"cut\.mp4: not a readable video"):
        list(
            watch(model, [tmp_path / "cut.mp4", write_frames(tmp_path / "good", range(3))], tmp_path / "out", once=True)
        )
    assert list_camera_events(read_events(tmp_path / "out")) == [("cut", "dead"), ("good", "alarm")]


def test_model_failure_is_an_event_and_the_frame_is_judged_by_the_next_run(model, tmp_path, monkeypatch):
    frames = write_frames(tmp_path / "north", [0])
    with monkeypatch.context() as patch, pytest.raises(ProcessingError, match="ZeroDivisionError"):
        patch.setattr(Predictor, "find_raw_candidates", lambda *arguments, **options: 1 / 0)
        list(watch(model, frames, tmp_path / "out", once=True))
    list(watch(model, frames, tmp_path / "out", confirm=(1, 1), once=True))
    assert [event["event"] for event in read_events(tmp_path / "out")] == ["unreadable", "alarm"]


def test_name_that_is_not_utf8_is_judged_once(model, tmp_path):
    write_frames(tmp_path / "in" / os.fsdecode(b"caf\xe9"), range(3))
    assert list_camera_events(watch(model, tmp_path / "in", tmp_path / "out", once=True)) == [("caf%E9", "alarm")]
    assert list(watch(model, tmp_path / "in", tmp_path / "out", once=True)) == []


def test_output_inside_the_source_is_not_judged(start_watch, tmp_path):
    running = start_watch(write_frames(tmp_path, []), every_s=0.02)
    write_frames(tmp_path / "north", range(3))
    running.wait_for_event("alarm")
    write_frames(tmp_path / "north", [3])
    running.wait_for_frames(4)
    assert [status.name for status in running.service.health.list_statuses()] == ["north"]


def test_remount_repeats_no_frame_and_misses_none(start_watch, tmp_path):
    mount_point = write_frames(tmp_path / "north", range(2))
    running = start_watch(mount_point, every_s=0.02, dead_after_s=0.5)
    running.wait_for_frames(2)
    mount_point.rename(tmp_path / "unmounted")
    running.wait_for_event("dead")
    remounted = (tmp_path / "unmounted").copy(tmp_path / "new inodes", preserve_metadata=True)
    write_frames(remounted, [2]).rename(mount_point)
    assert running.wait_for_event("alarm")["frame"] == get_frame_name(2)
    running.wait_for_event("alive")
    running.stop()
    assert running.count_judged_frames() == 3


def test_stalled_file_system_delays_no_other_source(start_watch, tmp_path, monkeypatch):
    is_responsive = threading.Event()
    read_file = directory_source.DirectorySource._read_file

    def read_after_stall(source, *arguments):
        if source.name == "nfs":
            is_responsive.wait()
        read_file(source, *arguments)

    monkeypatch.setattr(directory_source.DirectorySource, "_read_file", read_after_stall)
    monkeypatch.setattr(directory_source, "READ_TIMEOUT_S", 0.2)
    running = start_watch(*(write_frames(tmp_path / name, range(3)) for name in ("nfs", "local")), every_s=0.05)
    running.wait_for_event("alarm", "local")
    is_responsive.set()
    running.wait_for_event("alarm", "nfs")


def test_new_frames_go_before_a_backlog(start_watch, tmp_path):
    backlog_count = 5000
    directory = write_frames(tmp_path / "north", [])
    (tmp_path / "old.jpg").write_bytes(create_jpeg(0, has_smoke=False))
    os.utime(tmp_path / "old.jpg", (START_TIME_S, START_TIME_S))
    for index in range(backlog_count):
        (directory / get_frame_name(index)).hardlink_to(tmp_path / "old.jpg")
    running = start_watch(directory)
    running.wait_for_frames(1)
    write_frames(directory, range(backlog_count, backlog_count + 3))
    running.wait_for_event("alarm")
    assert running.count_judged_frames() < backlog_count / 2


def test_silent_camera_of_a_shared_directory_is_dead_also_after_a_restart(start_watch, model, tmp_path):
    for camera in ("east", "west"):
        write_frames(tmp_path / "uploads" / camera, [0], has_smoke=False)
    list(watch(model, tmp_path / "uploads", tmp_path / "out", once=True))
    running = start_watch(tmp_path / "uploads", dead_after_s=0.2)
    running.wait_for_event("dead", count=2)
    running.stop()
    assert list_camera_events(running.events) == [("east", "dead"), ("west", "dead")]

    restarted = start_watch(tmp_path / "uploads", dead_after_s=20)
    write_frames(tmp_path / "uploads/east", [1], has_smoke=False)
    restarted.wait_for_event("alive")
    assert list_camera_events(restarted.events) == [("east", "alive")]


def test_frozen_picture_in_new_files_is_dead(start_watch, tmp_path):
    directory = write_frames(tmp_path / "north", [])
    running = start_watch(directory, dead_after_s=2)

    def upload_same_picture():
        (directory / get_frame_name(len(os.listdir(directory)))).write_bytes(create_jpeg(0, has_smoke=False))
        return running.list_events("dead")

    assert wait_until(upload_same_picture, TIMEOUT_S)[0]["cause"] == "the picture is frozen"


def test_start_lists_thresholds_and_warns_of_an_unknown_camera(tmp_path, caplog):
    model = write_onnx_model(tmp_path / "model", camera_thresholds={"north-peak": 0.8})
    sources = [f"{name}={write_frames(tmp_path / name, [0])}" for name in ("north-peak", "north_peak")]
    with caplog.at_level("INFO"):
        list(watch(model, sources, tmp_path / "out", once=True))
    assert "north-peak: threshold 0.800" in caplog.messages
    assert "north_peak: threshold 0.500" in caplog.messages
    (warning,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert warning.startswith("north_peak: the model has no threshold") and "north-peak" in warning


def test_only_old_missing_files_lose_their_cursors(tmp_path):
    store = StateStore(tmp_path)
    cursors = FileCursors(store, "north")
    (tmp_path / "present.jpg").touch()
    versions = [
        FileVersion("present.jpg", FileSignature(0, 1)),
        FileVersion("gone/recent.jpg", FileSignature((tmp_path / "present.jpg").stat().st_mtime_ns, 1)),
        FileVersion("gone/old.jpg", FileSignature(0, 1)),
    ]
    store.write_changes(map(cursors.create_change, versions))
    cursors.prune_missing(tmp_path)
    assert [cursors.is_judged(version) for version in versions] == [True, True, False]
    store.close()
