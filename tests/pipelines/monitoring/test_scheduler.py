import time
from types import SimpleNamespace

import pytest

from plumeforge.pipelines.monitoring import scheduler as scheduler_module
from plumeforge.pipelines.monitoring.frames import CameraFrame, FrameContent
from plumeforge.pipelines.monitoring.scheduler import MAX_LIVE_WAIT_S, FrameScheduler

SOURCE = SimpleNamespace(name="source")


def create_frame(camera, time_s, **fields):
    return CameraFrame(SOURCE, camera, time_s, f"{camera}{time_s}", **fields)


@pytest.fixture
def take_names(monkeypatch):
    """Return a function that empties a scheduler, on a clock by which each frame takes a quarter of a second."""
    clock = SimpleNamespace(now_s=time.monotonic())
    monkeypatch.setattr(scheduler_module, "time", SimpleNamespace(monotonic=lambda: clock.now_s))

    def take_all_names(scheduler):
        names = []
        while frame := scheduler.take_frame(0):
            clock.now_s += 0.25
            scheduler.finish_frame(frame, is_judged=True)
            names.append(frame.name)
        return names

    return take_all_names


@pytest.mark.parametrize(
    ("backlog_count", "expected_indices"), [(30, range(31)), (100, [0, 1, 2, *range(93, 101), *range(3, 93)])]
)
def test_new_frame_follows_a_short_backlog_and_only_the_end_of_a_long_one(take_names, backlog_count, expected_indices):
    scheduler = FrameScheduler()
    scheduler.submit_backlog([create_frame("a", index, is_new=False) for index in range(backlog_count)])
    scheduler.submit_live(create_frame("a", backlog_count))
    assert take_names(scheduler) == [f"a{index}" for index in expected_indices]


def test_late_upload_waits_for_other_cameras_live_frames(take_names):
    scheduler = FrameScheduler()
    scheduler.submit_live(create_frame("a", 9))
    scheduler.finish_frame(scheduler.take_frame(0), is_judged=True)
    scheduler.submit_live(create_frame("a", 1))
    scheduler.submit_live(create_frame("b", 9))
    assert take_names(scheduler) == ["b9", "a1"]


def test_overload_serves_cameras_in_turn_newest_first_and_keeps_older_files(take_names):
    scheduler = FrameScheduler()
    for camera in "ab":
        for index in range(3):
            frame = create_frame(camera, index)
            frame.queued_at_s -= 2 * MAX_LIVE_WAIT_S
            scheduler.submit_live(frame)
    assert take_names(scheduler) == ["a2", "b2", "a0", "b0", "a1", "b1"]


def test_frame_in_memory_is_replaced_without_losing_its_turn(take_names):
    scheduler = FrameScheduler()
    for camera, time_s in [("a", 0), ("b", 0), ("a", 1), ("a", 2)]:
        scheduler.submit_live(create_frame(camera, time_s, content=FrameContent(b"")))
    assert take_names(scheduler) == ["a2", "b0"]
    assert scheduler.skipped_count == 2
