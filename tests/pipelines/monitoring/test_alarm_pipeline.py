import itertools

import cv2
import numpy as np
import pytest

from plumeforge.errors import InputError
from plumeforge.pipelines.imaging.codecs import decode_image
from plumeforge.pipelines.serving.alarm_pipeline import AlarmPipeline, IgnoreRegion, PipelineFrame, replay_alarms
from plumeforge.pipelines.serving.alarm_tracker import AlarmRule, AlarmTracker
from plumeforge.pipelines.serving.predictor import load_model
from plumeforge.pipelines.serving.views import CameraState
from tests.onnx_model import write_onnx_model
from tests.support import create_landscape

PLUME_BOX = (50, 44, 76, 66)
DETECTION = [10, 10, 30, 30, 0.9]


@pytest.fixture(scope="module")
def predictor(tmp_path_factory):
    return load_model(write_onnx_model(tmp_path_factory.mktemp("model")))


def track_frames(timed_detections):
    """Return the indices of the (time_s, detections) frames that alarm."""
    tracker = AlarmTracker()
    return [
        index
        for index, (time_s, detections) in enumerate(timed_detections)
        if tracker.add_frame(time_s, np.reshape(detections, (-1, 5)), AlarmRule())
    ]


def create_frames(images):
    return [PipelineFrame("peak", None, 60.0 * index, image) for index, image in enumerate(images)]


def get_alarm_indices(results):
    return [index for index, result in enumerate(results) if len(result.alarms_N5)]


@pytest.mark.parametrize("interval_s", [1, 60, 600])
def test_growing_plume_alarms_once_at_any_interval(interval_s):
    frames = [(interval_s * index, [] if index in (1, 9, 10) else [0, 0, 20 + index, 20, 0.9]) for index in range(40)]
    assert track_frames(frames) == [3]


def test_wandering_box_never_alarms():
    assert track_frames((60 * index, [30 * index, 0, 30 * index + 20, 20, 0.9]) for index in range(9)) == []


def test_alarm_at_dusk_does_not_silence_next_morning():
    times_s = [0, 60, 120, 43_200, 43_260, 43_320]
    assert track_frames((time_s, DETECTION) for time_s in times_s) == [2, 5]


def test_standing_false_alarm_does_not_absorb_overlapping_plume():
    frames = [(60 * index, [DETECTION]) for index in range(20)]
    frames += [(60 * index, [DETECTION, [25, 0, 60, 25, 0.8]]) for index in range(20, 30)]
    assert track_frames(frames) == [2, 22]


def test_late_frames_do_not_break_confirmation():
    frames = []
    for index in range(3):
        frames.append((10_000 + 60 * index, DETECTION))
        frames += [(300 * index + 60 * late_index, []) for late_index in range(5)]
    assert track_frames(frames) == [12]


def test_late_frames_alarm_only_for_an_unreported_plume():
    live_frames = [(1000 + 60 * index, DETECTION) for index in range(3)]
    assert track_frames(live_frames + [(60 * index, DETECTION) for index in range(3)]) == [2]
    assert track_frames(live_frames + [(60 * index, [50, 50, 70, 70, 0.9]) for index in range(3)]) == [2, 5]


def test_rule_rejects_more_hits_than_frames():
    with pytest.raises(InputError, match="got N=6, M=5"):
        AlarmRule(6, 5)


def test_patrol_alarms_on_its_smoky_preset(predictor):
    images = [create_landscape(index % 4, index, PLUME_BOX if index % 4 == 2 else None) for index in range(40)]
    results = AlarmPipeline(predictor).process_frames(create_frames(images))
    assert [result.frame.view_id for result in results] == [1, 2, 3, 4] * 10
    assert get_alarm_indices(results) == [10]
    assert [index for index, result in enumerate(results) if result.frame.changes] == [1, 2, 3]


def test_resolution_change_and_sway_keep_the_view_and_its_track(predictor):
    images = [create_landscape(3, index, PLUME_BOX) for index in range(3)]
    images[1] = cv2.resize(images[1], (144, 108))
    images[2] = np.roll(images[2], 8, axis=1)
    results = AlarmPipeline(predictor).process_frames(create_frames(images))
    assert get_alarm_indices(results) == [2]
    assert results[2].frame.offset == pytest.approx((8 / 128, 0))
    assert [result.frame.changes for result in results] == [[], [], ["moved"]]


def test_unrecognisable_picture_still_alarms(predictor):
    images = [create_landscape(index, index, PLUME_BOX if index >= 12 else None) for index in range(16)]
    assert get_alarm_indices(AlarmPipeline(predictor).process_frames(create_frames(images))) == [14]


def test_health_reports_dark_light_and_frozen(predictor):
    day = create_landscape()
    with_clock = day.copy()
    with_clock[:6, :40] = 0
    results = AlarmPipeline(predictor).process_frames(create_frames([day, day // 12, day // 12, day, with_clock]))
    assert [result.frame.changes for result in results] == [[], ["dark"], [], ["light"], ["frozen"]]


def test_ignored_box_does_not_suppress_smoke_outside_its_region(predictor, monkeypatch):
    candidates_N5 = np.array([[0, 0, 100, 96, 0.9], [70, 10, 90, 30, 0.8]])
    monkeypatch.setattr(predictor, "find_raw_candidates", lambda *_: candidates_N5)
    pipeline = AlarmPipeline(predictor, ignore_regions=[IgnoreRegion((0, 0, 0.5, 1))])
    (result,) = pipeline.process_frames(create_frames([create_landscape()]))
    assert result.frame.detections_N5.tolist() == [[70, 10, 90, 30, 0.8]]


def test_restored_state_and_replay_give_the_same_alarms(predictor):
    frames = create_frames([create_landscape(index % 2, index, PLUME_BOX if index % 2 else None) for index in range(9)])
    results = []
    state_json = AlarmPipeline(predictor).dump_camera_state("peak")
    for frame in frames:
        pipeline = AlarmPipeline(predictor)
        pipeline.load_camera_state("peak", state_json)
        results += pipeline.process_frames([frame])
        state_json = pipeline.dump_camera_state("peak")
    replayed = replay_alarms([result.frame for result in results], predictor.get_threshold, AlarmRule())
    assert get_alarm_indices(results) == get_alarm_indices(replayed) == [5]


def observe_files(paths):
    state = CameraState()
    observations = [
        state.observe_frame(decode_image(path.read_bytes(), shrink=2), 60.0 * index) for index, path in enumerate(paths)
    ]
    return [observation.view.view_id for observation in observations if observation.view]


@pytest.mark.parametrize("directory", ["service/val/days/pradollano", "service/val/fog/ardeche-view2"])
def test_real_light_and_fog_leave_one_view(data, directory):
    assert set(observe_files(sorted((data / directory).rglob("*.jpg")))) == {1}


def test_patrol_of_real_cameras_is_told_apart(data):
    directories = sorted((data / "service/val/ignitions").iterdir())[:4]
    rounds = zip(*(sorted(directory.rglob("*.jpg"))[-10:] for directory in directories), strict=True)
    assert observe_files(itertools.chain.from_iterable(rounds)) == [1, 2, 3, 4] * 10
