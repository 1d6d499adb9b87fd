"""`evaluate`: a saved model's metrics on a labelled dataset."""

import logging
from collections.abc import Iterable
from pathlib import Path

from plumeforge.pipelines.datasets.reading import check_usable, read_dataset
from plumeforge.pipelines.evaluation.alarm_metrics import compute_alarm_metrics
from plumeforge.pipelines.evaluation.bootstrap import bootstrap_rates, compute_rate_intervals, get_fire_indices
from plumeforge.pipelines.evaluation.false_alarms import save_false_alarms
from plumeforge.pipelines.evaluation.frame_metrics import (
    compute_confusion_counts,
    compute_metrics,
    to_json_numbers,
)
from plumeforge.pipelines.evaluation.scoring import predict_frames
from plumeforge.pipelines.outputs import OutputDirectory
from plumeforge.pipelines.serving.predictor import load_model
from plumeforge.pipelines.studies.result_types import EvaluationResults, FileProblem

logger = logging.getLogger(__name__)


def evaluate(
    model: str | Path,
    dataset: str | Path,
    *,
    smoke_classes: Iterable[str] = (),
    false_alarms: str | Path | None = None,
    time_zone: str | None = None,
    path_pattern: str | None = None,
) -> EvaluationResults:
    """Return a model's rates in percent, their 95% intervals, and its alarm metrics.

    Args:
        model: The directory of a model or of a run.
        dataset: A directory of labelled images. If it has no labels, every image counts as clear.
        smoke_classes: Additional class names that mean smoke.
        false_alarms: A directory to which to add the clear frames that score above the threshold.
        time_zone: The IANA time zone of times that have no UTC offset. By default, UTC.
        path_pattern: The layout of the paths, such as `{camera}/%Y/%m/%d/%H%M`. By default, it is inferred.
    """
    output_directory = OutputDirectory(false_alarms, "evaluate") if false_alarms else None
    skipped_path = output_directory.path if output_directory else None
    labelled = check_usable(
        read_dataset(dataset, smoke_classes, skip=skipped_path, time_zone=time_zone, path_pattern=path_pattern)
    )
    if labelled.format == "images" and all(frame.label == "clear" for frame in labelled.frames):
        logger.info("%s has no labels, so every image counts as clear", dataset)

    predictor = load_model(model)
    threshold = predictor.get_threshold
    predictions = predict_frames(predictor, labelled.frames)
    if output_directory:
        positives = [prediction.frame for prediction in predictions if prediction.exceeds_threshold(threshold)]
        save_false_alarms(
            [frame for frame in positives if frame.label == "clear" and not frame.fire_only], output_directory
        )

    counts_N4 = compute_confusion_counts(predictions, threshold)
    rate_samples = bootstrap_rates(counts_N4[None], get_fire_indices(labelled.frames))
    alarms = compute_alarm_metrics(predictions, threshold, predictor.metadata.alarm_rule)
    if alarms["frames_without_time"]:
        logger.warning(
            "%s: %d of %d images have no time and are left out of the alarm metrics; give their times in frames.csv",
            dataset,
            alarms["frames_without_time"],
            len(predictions),
        )
    results = {
        "images": len(predictions),
        **compute_metrics(predictions, threshold),
        "intervals": compute_rate_intervals(rate_samples),
        "alarms": alarms,
        "problems": [FileProblem(file=problem.file, cause=problem.cause) for problem in labelled.problems],
    }
    return to_json_numbers(results)
