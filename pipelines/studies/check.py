"""The check before deploying: how soon a model alarms on synthetic fires in each camera's own footage."""

import json
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from plumeforge.cluster.storage import StoragePath
from plumeforge.pipelines.evaluation.alarm_metrics import SECONDS_PER_MINUTE, find_alarms, split_streams
from plumeforge.pipelines.evaluation.frame_metrics import FramePrediction, to_json_numbers
from plumeforge.pipelines.evaluation.scoring import read_predictions
from plumeforge.pipelines.evaluation.thresholds import apply_single_frame_offset
from plumeforge.pipelines.grouping import group_items
from plumeforge.pipelines.studies.clear_footage import summarise_false_alarms
from plumeforge.pipelines.studies.result_types import CameraCheck, CheckedFire, CheckResults, FireSummary
from plumeforge.pipelines.studies.results import EvaluatedModel
from plumeforge.pipelines.studies.study import CheckPlan
from plumeforge.pipelines.synthesis.check_clips import (
    LEAD_IN_FRAME_COUNT,
    ClipParameters,
    get_mask_name,
)

MAX_HIT_AREA_FRACTION = 0.5
MIN_HIT_OVERLAP_FRACTION = 0.25
# An alarm is late if it comes after both of these, so a long interval does not make every alarm late.
LATE_MINUTES = 5.5
LATE_FRAME_COUNT = 2
WORST_CLEAR_FRAME_COUNT = 2


class CheckedClip(NamedTuple):
    predictions: list[FramePrediction]
    alarms: list[np.ndarray]
    """For each frame, the (N, 5) detections that alarm."""
    fires: list[CheckedFire]
    ground_mask: StoragePath


@dataclass(frozen=True)
class Check:
    """The results, and by camera the frames that the report draws."""

    results: CheckResults
    clips: dict[str, list[CheckedClip]]
    worst_clear_frames: dict[str, list[FramePrediction]]


def _read_parameters(prediction: FramePrediction) -> ClipParameters:
    return json.loads(prediction.frame.parameters or "{}")


def is_hit(alarms_N5: np.ndarray, box: list[float], frame_area: float) -> bool:
    """Return whether an alarm covers under half of the frame, and shares a quarter of the smaller area with `box`."""
    areas_N = (alarms_N5[:, 2:4] - alarms_N5[:, :2]).prod(axis=1)
    overlaps_N = (np.minimum(alarms_N5[:, 2:4], box[2:]) - np.maximum(alarms_N5[:, :2], box[:2])).clip(0).prod(axis=1)
    min_overlaps_N = MIN_HIT_OVERLAP_FRACTION * np.minimum(areas_N, (box[2] - box[0]) * (box[3] - box[1]))
    return bool(((overlaps_N >= min_overlaps_N) & (areas_N < MAX_HIT_AREA_FRACTION * frame_area)).any())


def _judge_fire(predictions: list[FramePrediction], alarms: list[np.ndarray], fire_index: int) -> CheckedFire:
    first_frame = predictions[0].frame
    foot_x, foot_y = _read_parameters(predictions[0])["feet"][fire_index]
    fire = CheckedFire(
        x=foot_x / first_frame.width, y=foot_y / first_frame.height, outcome="missed", minutes_to_alarm=None
    )
    for frame_index, (prediction, alarms_N5) in enumerate(zip(predictions, alarms, strict=True)):
        box = _read_parameters(prediction)["boxes"][fire_index]
        if box and is_hit(alarms_N5, box, first_frame.width * first_frame.height):
            minutes = (prediction.frame.seconds or 0) / SECONDS_PER_MINUTE
            is_late = minutes > LATE_MINUTES and frame_index >= LEAD_IN_FRAME_COUNT + LATE_FRAME_COUNT
            return fire | {"outcome": "late" if is_late else "found", "minutes_to_alarm": minutes}
    return fire


def _judge_clip(predictions: list[FramePrediction], model: EvaluatedModel, clips_path: StoragePath) -> CheckedClip:
    first_frame = predictions[0].frame
    alarms = find_alarms(predictions, model.get_threshold(first_frame.camera), model.alarm_rule)
    fire_count = len(_read_parameters(predictions[0])["feet"])
    fires = [_judge_fire(predictions, alarms, index) for index in range(fire_count)]
    return CheckedClip(predictions, alarms, fires, clips_path / get_mask_name(first_frame.sequence))


def _summarise_fires(clips: list[CheckedClip], clear: list[FramePrediction], model: EvaluatedModel) -> FireSummary:
    fires = [fire for clip in clips for fire in clip.fires]
    minutes = [fire["minutes_to_alarm"] for fire in fires if fire["minutes_to_alarm"] is not None]
    return FireSummary(
        fires=len(fires),
        fires_found=len(minutes),
        median_minutes_to_alarm=float(np.median(minutes)) if minutes else None,
        **summarise_false_alarms(clear, model.get_threshold, model.alarm_rule),
    )


def _select_worst_frames(clear: list[FramePrediction]) -> list[FramePrediction]:
    """Return the highest scores. A frame that was also scored without history appears once."""
    by_name = {prediction.frame.name: prediction for prediction in sorted(clear, key=lambda item: item.score)}
    return sorted(by_name.values(), key=lambda prediction: -prediction.score)[:WORST_CLEAR_FRAME_COUNT]


def evaluate_check(plan: CheckPlan, model: EvaluatedModel, cache: StoragePath) -> Check:
    """Replay the scores of `model` on the clips of `plan`, which must be in `cache`, through its alarm rule."""
    clips_path = plan.clips.get_output_path(cache)
    scores_path = plan.create_scoring_stage(model.training).get_output_path(cache)
    predictions = apply_single_frame_offset(read_predictions(scores_path, clips_path), model.thresholds)
    clips = [_judge_clip(stream, model, clips_path) for stream in split_streams(predictions)]
    clips_by_camera = group_items(clips, lambda clip: clip.predictions[0].frame.camera or "")
    clear = model.predictions.get("held_out", [])
    clear_by_camera = group_items(clear, lambda prediction: prediction.frame.camera or "")
    worst_frames = {camera: _select_worst_frames(clear_by_camera.get(camera, [])) for camera in clips_by_camera}

    cameras = {}
    for camera, camera_clips in clips_by_camera.items():
        parameters = _read_parameters(camera_clips[0].predictions[0])
        cameras[camera] = CameraCheck(
            footage=parameters["source"],
            is_still=parameters["is_still"],
            threshold=model.get_threshold(camera),
            **_summarise_fires(camera_clips, clear_by_camera.get(camera, []), model),
            locations=[fire for clip in camera_clips for fire in clip.fires],
            worst_clear_frames={prediction.frame.name: prediction.score for prediction in worst_frames[camera]},
        )
    results = CheckResults(
        synthetic=True,
        **_summarise_fires(clips, clear, model),
        cameras=cameras,
        unchecked_cameras=sorted(plan.cameras - cameras.keys()),
    )
    return Check(to_json_numbers(results), clips_by_camera, worst_frames)
