"""One trial, as it runs in a Ray Tune actor: its unfinished stages, then its metrics on the val split."""

import json
import math
import statistics
from dataclasses import dataclass, field
from typing import Any

import ray.cloudpickle
import torch
from ray import tune

from plumeforge.cluster.cache.stages import Metrics, StageUpdate
from plumeforge.cluster.execution.runner import StageRunner
from plumeforge.cluster.execution.worker_errors import REPORTED_ERRORS, WorkerError
from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.training.loop import VALIDATION_COUNT
from plumeforge.errors import InputError
from plumeforge.pipelines.evaluation.alarm_metrics import compute_alarm_metrics
from plumeforge.pipelines.evaluation.frame_metrics import to_json_numbers
from plumeforge.pipelines.studies.results import CALIBRATION_SETS, EvaluatedModel, compute_mean_metrics, evaluate_arms
from plumeforge.tune.planning import TrialPlan

MAX_DELAY_MINUTES = 20
FINAL_RUNG = VALIDATION_COUNT + 1
"""The rung of a trial's final result. Earlier rungs are validations during training."""


def _get_plan_path(cache: StoragePath, trial_id: str) -> StoragePath:
    return cache / "ray-tune" / f"{trial_id}.plan"


def write_trial_plan(cache: StoragePath, trial_id: str, plan: TrialPlan) -> None:
    """Store `plan` for `run_trial`, which can't create it from its config without the user's files."""
    _get_plan_path(cache, trial_id).write(ray.cloudpickle.dumps(plan))


def compute_mean_delay(models: list[EvaluatedModel]) -> float:
    """Return the mean minutes to alarm over the fires of val. A miss or a false alarm costs `MAX_DELAY_MINUTES`."""
    delays = []
    for model in models:
        alarms = compute_alarm_metrics(model.predictions["val"], model.get_threshold, model.alarm_rule)
        if not alarms["fires"]:
            raise InputError("objective: delay needs fires in data.val whose frames have times")
        minutes = [sequence["minutes_to_alarm"] for sequence in alarms["sequences"]]
        found_minutes = sum(min(value, MAX_DELAY_MINUTES) for value in minutes if value is not None)
        error_count = alarms["fires"] - alarms["fires_found"] + (alarms["false_alarms"] or 0)
        delays.append((found_minutes + error_count * MAX_DELAY_MINUTES) / alarms["fires"])
    return statistics.fmean(delays)


@dataclass
class _TrialReporter:
    """Reports to Tune, each time with the metric history of the stage `stage_key` as JSON."""

    stage_key: str
    use_early_stopping: bool
    metric_history: list[Metrics] = field(default_factory=list)
    reported_rung: int = 0

    def report_rung(self, rung: int, objective: float, **values: Any) -> None:
        """Report a result. It doesn't return if ASHA stops the trial."""
        self.reported_rung = rung
        tune.report({"rung": rung, "objective": objective, "metric_history": json.dumps(self.metric_history), **values})

    def report_validations(self, update: StageUpdate) -> None:
        """Keep the training's metrics and, with early stopping, report each new validation AUC among them."""
        if update.stage.key != self.stage_key:
            return
        self.metric_history = update.metric_history
        if self.use_early_stopping:
            validation_scores = [point["val_AUC"] for point in self.metric_history if "val_AUC" in point]
            # The last validation is skipped: training is complete by then, so stopping would save nothing.
            for score in validation_scores[self.reported_rung : VALIDATION_COUNT - 1]:
                self.report_rung(self.reported_rung + 1, score)


def run_trial(
    config: dict[str, Any], cache: StoragePath, objective: str, thread_count: int | None, use_early_stopping: bool
) -> None:
    """Run the plan that the searcher made from `config`, and report its metrics on val, or its error, to Tune.

    With a `thread_count`, the stages run in this process on that many threads. With None, they run on Ray workers.
    """
    plan_path = _get_plan_path(cache, tune.get_context().get_trial_id())
    plan: TrialPlan = ray.cloudpickle.loads(plan_path.read())
    plan_path.delete()
    torch.set_num_threads(thread_count or 1)
    reporter = _TrialReporter(plan.training_stage.key, use_early_stopping)
    runner = StageRunner(
        cache, plan.recipe.compute, in_process=thread_count is not None, on_stage_update=reporter.report_validations
    )
    if use_early_stopping:
        runner.validation = plan.study.sets["val"].get_output_path(cache)
    try:
        runner.run(plan.target_stages)
        models = evaluate_arms(plan.recipe, plan.study, cache, list(CALIBRATION_SETS))[plan.arm_name]
        metrics = to_json_numbers(compute_mean_metrics(models)["val"])
        if objective == "delay":
            metrics["delay"] = compute_mean_delay(models)
    except REPORTED_ERRORS as error:
        reporter.report_rung(FINAL_RUNG, math.nan, error=WorkerError.from_exception(error).model_dump_json())
        return
    reporter.report_rung(FINAL_RUNG, metrics[objective] or 0.0, val=metrics)
