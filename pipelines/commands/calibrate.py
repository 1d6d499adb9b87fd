"""`calibrate`: new thresholds for a saved model, from new clear footage and without training."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypedDict

from plumeforge.cluster.storage import StoragePath
from plumeforge.errors import InputError
from plumeforge.pipelines.datasets.frames import Frame
from plumeforge.pipelines.datasets.options import ReadOptions
from plumeforge.pipelines.evaluation.alarm_metrics import HOURS_PER_DAY, count_footage_hours, split_streams
from plumeforge.pipelines.evaluation.frame_metrics import FramePrediction, to_json_numbers
from plumeforge.pipelines.evaluation.scoring import predict_frames
from plumeforge.pipelines.evaluation.thresholds import (
    MAX_THRESHOLD,
    MIN_CAMERA_FRAME_COUNT,
    Calibration,
    Thresholds,
    apply_single_frame_offset,
    choose_thresholds,
    find_lowest_threshold,
)
from plumeforge.pipelines.grouping import group_items
from plumeforge.pipelines.outputs import OutputDirectory
from plumeforge.pipelines.recipes.evaluation import ThresholdSettings
from plumeforge.pipelines.recipes.validation import validate_settings
from plumeforge.pipelines.serving.inference import Predictor
from plumeforge.pipelines.serving.metadata import METADATA_FILE, ModelMetadata
from plumeforge.pipelines.serving.model_directory import write_model_directory
from plumeforge.pipelines.serving.predictor import load_own_model
from plumeforge.pipelines.studies.archive import FrameArchive
from plumeforge.pipelines.studies.clear_footage import FalseAlarmSummary, summarise_false_alarms
from plumeforge.pipelines.studies.clip_sampling import HISTORY_CLIP_LENGTH, sample_frames
from plumeforge.pipelines.studies.data_sources import check_archive
from plumeforge.pipelines.studies.hold_out import create_untimed_copies, drop_copies
from plumeforge.pipelines.studies.training_record import TrainingRecord

logger = logging.getLogger(__name__)

DEFAULT_MAX_FRAME_COUNT = 5000


class CameraCalibration(FalseAlarmSummary):
    threshold: float
    previous_threshold: float
    frames: int


class CalibrationResults(TypedDict):
    """The result of `calibrate`."""

    model: str
    threshold: float
    cameras: dict[str, CameraCalibration]
    """Frames that name no camera are under the empty name."""
    skipped_training_frames: int
    warnings: list[str]


def _read_settings(metadata: ModelMetadata, false_alarms_per_day: float | None, max_frames: int) -> ThresholdSettings:
    """Return the settings with which the model was first calibrated, changed by the arguments."""
    values = (metadata.recipe or {}).get("threshold", {}) | {"max_frames": max_frames}
    if false_alarms_per_day is not None:
        values["false_alarms_per_day"] = false_alarms_per_day
    if metadata.alarm_rule.strong_margin is not None:
        values["strong_margin"] = metadata.alarm_rule.strong_margin
    return validate_settings(ThresholdSettings, values, "calibrate")


def _read_footage(
    archives: dict[Path, FrameArchive], record: TrainingRecord, known_cameras: set[str], max_count: int
) -> tuple[list[Frame], int]:
    """Return at most `max_count` clear frames that are not in `record`, and the number skipped for being in it."""
    samples: list[list[Frame]] = []
    skipped_count = 0
    # Small directories come first and are taken whole, so that reviewed false alarms are never sampled away.
    for index, (path, archive) in enumerate(sorted(archives.items(), key=lambda pair: len(pair[1].items))):
        directory_name = path.expanduser().resolve().name
        default_camera = directory_name if directory_name in known_cameras or len(archives) > 1 else None
        items = [item for item in archive.items if not record.covers_time(item.camera or default_camera, item.time)]
        quota = (max_count - sum(map(len, samples))) // (len(archives) - index)
        frames = sample_frames(archive, items, quota, HISTORY_CLIP_LENGTH)
        check_archive(archive, "the footage")
        new_frames = [frame for frame in frames if not record.contains_image(frame)]
        skipped_count += len(archive.items) - len(items) + len(frames) - len(new_frames)
        samples.append([replace(frame, camera=frame.camera or default_camera) for frame in new_frames])

    footage: list[Frame] = []
    for sample in reversed(samples):
        footage += drop_copies(sample, footage)
    return [frame for frame in footage if not frame.is_dark], skipped_count


def _set_thresholds_by_rate(
    thresholds: Thresholds, predictions: Sequence[FramePrediction], metadata: ModelMetadata, settings: ThresholdSettings
) -> None:
    """Replace a single-frame model's `thresholds` with those at which its own alarm rule meets the daily rate."""
    calibration = thresholds["calibration"]
    camera_thresholds = {}
    for camera, streams in group_items(split_streams(predictions), lambda stream: stream[0].frame.camera or "").items():
        if sum(map(len, streams)) >= MIN_CAMERA_FRAME_COUNT:
            lowest = find_lowest_threshold(streams, metadata.alarm_rule, settings.false_alarms_per_day)
            camera_thresholds[camera] = min(lowest + settings.camera_margin, MAX_THRESHOLD)
            calibration["hours"][camera] = sum(map(count_footage_hours, streams))
    thresholds["threshold"] = camera_thresholds.pop("", max(camera_thresholds.values(), default=metadata.threshold))
    thresholds["camera_thresholds"] = camera_thresholds
    hours = sum(calibration["hours"].values())
    if settings.false_alarms_per_day * hours < HOURS_PER_DAY:
        calibration["warnings"].append(f"{hours:.1f} hours of footage cannot show so low a rate, so expect more alarms")


def _check_rate_evidence(calibration: Calibration, cameras: set[str], source: str) -> None:
    """Warn of each of `cameras` that has no hours in `calibration`, and raise InputError if none has any."""
    if not calibration["hours"]:
        raise InputError(
            f"{source}: a rate of false alarms needs over {MIN_CAMERA_FRAME_COUNT} consecutive frames of a camera, "
            "with times; see what `plumeforge inspect` infers"
        )
    for camera in sorted(cameras - calibration["hours"].keys()):
        calibration["warnings"].append(f"camera {camera!r} has too few consecutive frames with times to be calibrated")


def _keep_missing_cameras(
    thresholds: Thresholds, metadata: ModelMetadata, known_cameras: set[str], *, has_unnamed_camera: bool
) -> None:
    """Add to `thresholds` the present threshold of each of `known_cameras` that it lacks."""
    missing_cameras = sorted(known_cameras - thresholds["camera_thresholds"].keys())
    for camera in missing_cameras:
        thresholds["camera_thresholds"][camera] = metadata.camera_thresholds.get(camera, metadata.threshold)
    if missing_cameras and not has_unnamed_camera:  # Footage of some cameras says nothing about the others.
        thresholds["threshold"] = metadata.threshold
        thresholds["single_frame_offset"] = metadata.single_frame_offset


def _write_model(original: Predictor, metadata: ModelMetadata, output_directory: OutputDirectory) -> None:
    # Format 1 has no checksums to list its files.
    names = list(original.metadata.checksums) or [
        name for name in original.directory.list_names() if name.startswith("model.") and name != METADATA_FILE
    ]
    files = {name: (original.directory / name).read() for name in names}
    with output_directory.replace_files():
        for name in (*files, METADATA_FILE):
            output_directory.reserve_path(name)
        write_model_directory(StoragePath.parse(output_directory.path), metadata, files)


def _summarise_cameras(
    predictions: Sequence[FramePrediction], original: Predictor, calibrated: Predictor
) -> dict[str, CameraCalibration]:
    return {
        camera: CameraCalibration(
            threshold=calibrated.get_threshold(camera),
            previous_threshold=original.get_threshold(camera),
            frames=len(group),
            **summarise_false_alarms(group, calibrated.get_threshold, calibrated.metadata.alarm_rule),
        )
        for camera, group in sorted(group_items(predictions, lambda prediction: prediction.frame.camera or "").items())
    }


def calibrate(
    model: str | Path,
    footage: str | Path | Iterable[str | Path],
    out: str | Path,
    *,
    false_alarms_per_day: float | None = None,
    max_frames: int = DEFAULT_MAX_FRAME_COUNT,
    time_zone: str | None = None,
    path_pattern: str | None = None,
) -> CalibrationResults:
    """Write a copy of a model with new thresholds, and return each camera's threshold, hours and false alarms.

    Args:
        model: The directory of a model, an export or a run. It is not changed.
        footage: One or more directories of clear frames. Dark frames and those that were trained on are skipped.
        out: The directory of the new model.
        false_alarms_per_day: The target per camera. By default, the rule of the model's recipe applies.
        max_frames: The most frames to score. Of more footage, clips are sampled.
        time_zone: The IANA time zone of times that have no UTC offset. By default, UTC.
        path_pattern: The layout of the paths, such as `{camera}/%Y/%m/%d/%H%M`. By default, it is inferred.
    """
    original = load_own_model(model)
    metadata = original.metadata
    settings = _read_settings(metadata, false_alarms_per_day, max_frames)
    output_directory = OutputDirectory(out, "calibrate")
    if output_directory.path.is_relative_to(original.directory.path):
        raise InputError(f"{out}: is in the model's directory, which is never changed; choose another --out")

    stored_fields = metadata.model_extra or {}
    record = TrainingRecord.model_validate(stored_fields.get("trained_on", {}))
    known_cameras = {*metadata.camera_thresholds, *record.periods} - {""}
    paths = [Path(footage)] if isinstance(footage, str | Path) else list(map(Path, footage))
    options = ReadOptions(time_zone=time_zone, path_pattern=path_pattern)
    archives = {path: FrameArchive([path], options, output_directory.path) for path in paths}
    frames, skipped_count = _read_footage(archives, record, known_cameras, settings.max_frames)
    source = ", ".join(map(str, paths))
    if not frames:
        raise InputError(f"{source}: no clear daylight frame is new to the model ({skipped_count} were trained on)")

    unshifted = Predictor(original.directory, metadata.replace_fields(single_frame_offset=0.0), original.network)
    untimed_copies = create_untimed_copies(frames) if metadata.uses_history else []
    predictions = predict_frames(unshifted, frames + untimed_copies)
    is_by_rate = metadata.uses_history or false_alarms_per_day is not None
    thresholds = choose_thresholds(predictions, settings, uses_history=metadata.uses_history)
    thresholds.pop("alarm_rule", None)  # The model keeps its own.
    if is_by_rate and not metadata.uses_history:
        _set_thresholds_by_rate(thresholds, predictions, metadata, settings)
    cameras = {frame.camera or "" for frame in frames}
    if is_by_rate:
        _check_rate_evidence(thresholds["calibration"], cameras, source)
    _keep_missing_cameras(thresholds, metadata, known_cameras, has_unnamed_camera="" in cameras)
    warnings = thresholds["calibration"]["warnings"]
    if "trained_on" not in stored_fields:
        warnings.append("the model does not list its training frames; if the footage has any, expect more false alarms")

    calibrated = Predictor(original.directory, metadata.replace_fields(**thresholds), original.network)
    _write_model(original, calibrated.metadata, output_directory)
    for warning in warnings:
        logger.warning("Calibration: %s", warning)
    results = CalibrationResults(
        model=str(output_directory.path),
        threshold=thresholds["threshold"],
        cameras=_summarise_cameras(
            apply_single_frame_offset(predictions[: len(frames)], thresholds), original, calibrated
        ),
        skipped_training_frames=skipped_count,
        warnings=warnings,
    )
    return to_json_numbers(results)
