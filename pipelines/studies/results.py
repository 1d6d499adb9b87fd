"""The results of a finished study: every arm's rates, their intervals, and paired differences."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from plumeforge.cluster.storage import StoragePath
from plumeforge.pipelines.evaluation.alarm_metrics import compute_alarm_metrics
from plumeforge.pipelines.evaluation.bootstrap import (
    bootstrap_rates,
    compute_confidence_interval,
    compute_rate_intervals,
    get_fire_indices,
)
from plumeforge.pipelines.evaluation.frame_metrics import (
    FramePrediction,
    Metrics,
    compute_confusion_counts,
    compute_metrics,
    to_json_numbers,
)
from plumeforge.pipelines.evaluation.scoring import read_predictions
from plumeforge.pipelines.evaluation.thresholds import Thresholds, apply_single_frame_offset, choose_thresholds
from plumeforge.pipelines.recipes.schema import Recipe
from plumeforge.pipelines.serving.alarm_tracker import AlarmRule
from plumeforge.pipelines.serving.metadata import NETWORK_FILE, ModelMetadata
from plumeforge.pipelines.studies.result_types import RESULTS_FORMAT, PairedDifference, StudySummary
from plumeforge.pipelines.studies.study import Study, TrainingRun

CALIBRATION_SETS = ("held_out", "val")
TIE_DECIMALS = 6


@dataclass
class EvaluatedModel:
    """One training run with its thresholds and predictions."""

    training: TrainingRun
    thresholds: Thresholds
    predictions: dict[str, list[FramePrediction]]
    """By set name."""

    @property
    def alarm_rule(self) -> AlarmRule:
        return AlarmRule(**self.thresholds.get("alarm_rule", {}))

    def get_threshold(self, camera: str | None) -> float:
        """Return the threshold of `camera`, or the global one if it has none."""
        return self.thresholds["camera_thresholds"].get(camera or "", self.thresholds["threshold"])

    def compute_metrics(self) -> dict[str, Metrics]:
        """Return the metrics of every set but `held_out`, by set name."""
        metrics_by_set = {
            name: compute_metrics(predictions, self.get_threshold)
            for name, predictions in self.predictions.items()
            if name != "held_out"
        }
        if "traces" in metrics_by_set:  # Its boxes mark regions without smoke, so every hit is a false alarm.
            metrics_by_set["traces"] = {"alarm_rate": 100 - metrics_by_set["traces"]["Rm"]}
        return metrics_by_set


def evaluate_arms(recipe: Recipe, study: Study, cache: StoragePath, sets: list[str]) -> dict[str, list[EvaluatedModel]]:
    """Read every arm's predictions on `sets` from `cache`, and calibrate the thresholds of every seed."""
    # A classifier keeps the default threshold, because it may not use any of the target's labels.
    calibration_sets = CALIBRATION_SETS if recipe.study == "detection" else ()

    def evaluate_run(training: TrainingRun) -> EvaluatedModel:
        predictions = {
            name: read_predictions(scores.get_output_path(cache), study.sets[name].get_output_path(cache))
            for name, scores in training.scores.items()
            if name in sets
        }
        calibration = [prediction for name in calibration_sets for prediction in predictions.get(name, [])]
        metadata = ModelMetadata.read_file(training.model.get_output_path(cache) / NETWORK_FILE)
        thresholds = choose_thresholds(calibration, recipe.threshold, uses_history=metadata.uses_history)
        calibrated = {name: apply_single_frame_offset(scored, thresholds) for name, scored in predictions.items()}
        return EvaluatedModel(training, thresholds, calibrated)

    return {name: [evaluate_run(run) for run in runs] for name, runs in study.arms.items()}


def compute_mean_metrics(arm: list[EvaluatedModel]) -> dict[str, Metrics]:
    """Return the metrics of every set, averaged over the seeds of `arm`."""
    seeds = [model.compute_metrics() for model in arm]
    return {
        set_name: {name: float(np.mean([seed[set_name][name] for seed in seeds])) for name in metrics}
        for set_name, metrics in seeds[0].items()
    }


def select_best_arm(mean_metrics: dict[str, dict[str, Metrics]]) -> str:
    """Return the arm with the highest Ra on val. On a tie, or without Ra, the last arm: it has the most data."""

    def get_validation_score(arm_name: str) -> float:
        accuracy = mean_metrics[arm_name].get("val", {}).get("Ra", math.nan)
        return round(accuracy, TIE_DECIMALS) if math.isfinite(accuracy) else 0

    return max(reversed(mean_metrics), key=get_validation_score)


def select_saved_model(arms: dict[str, list[EvaluatedModel]]) -> EvaluatedModel:
    """Return the model that a run saves: the first seed of its best arm."""
    return arms[select_best_arm({name: compute_mean_metrics(arm) for name, arm in arms.items()})][0]


def _summarise_seed(model: EvaluatedModel, scored_on: str | None) -> dict[str, Any]:
    summary: dict[str, Any] = {"seed": model.training.seed, **model.thresholds, **model.compute_metrics()}
    if scored_on:
        predictions = model.predictions[scored_on]
        is_detector = predictions[0].localised
        summary["alarms"] = (
            compute_alarm_metrics(predictions, model.get_threshold, model.alarm_rule) if is_detector else None
        )
    return summary


def _add_comparisons(summary: StudySummary, study: Study, arms: dict[str, list[EvaluatedModel]], set_name: str) -> None:
    """Add the intervals and paired differences on the set `set_name` to `summary`."""
    frames = [prediction.frame for prediction in arms[summary["best"]][0].predictions[set_name]]
    fire_indices = get_fire_indices(frames)
    is_smoke = [frame.label == "smoke" for frame in frames]
    summary["fires"] = len(set(fire_indices[is_smoke]))
    summary["ungrouped"] = not all(frame.sequence for frame in frames)

    samples = {}
    for name, arm in arms.items():
        counts_SN4 = [compute_confusion_counts(model.predictions[set_name], model.get_threshold) for model in arm]
        samples[name] = bootstrap_rates(np.array(counts_SN4), fire_indices)
        summary["arms"][name]["intervals"] = compute_rate_intervals(samples[name])

    for name, control in study.comparisons:
        seed_pairs = zip(summary["arms"][name]["seeds"], summary["arms"][control]["seeds"], strict=True)
        by_seed = [seed[set_name]["Ra"] - control_seed[set_name]["Ra"] for seed, control_seed in seed_pairs]
        interval = compute_confidence_interval(samples[name]["Ra"] - samples[control]["Ra"])
        summary["differences"].append(
            PairedDifference(arm=name, control=control, Ra=float(np.mean(by_seed)), interval=interval, by_seed=by_seed)
        )


def summarise_study(study: Study, arms: dict[str, list[EvaluatedModel]]) -> StudySummary:
    """Return the metrics of `arms` as JSON values, with comparisons on test, or else on val."""
    mean_metrics = {name: compute_mean_metrics(arm) for name, arm in arms.items()}
    scored_on = next((name for name in ("test", "val") if name in study.sets), None)
    summary = StudySummary(
        format=RESULTS_FORMAT, scored_on=scored_on, best=select_best_arm(mean_metrics), arms={}, differences=[]
    )
    for name, arm in arms.items():
        summary["arms"][name] = {**mean_metrics[name], "seeds": [_summarise_seed(model, scored_on) for model in arm]}
    if scored_on:
        _add_comparisons(summary, study, arms, scored_on)
    return to_json_numbers(summary)
