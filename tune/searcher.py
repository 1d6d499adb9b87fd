"""Ray Tune's Optuna searcher, with a record of every trial in `trials.json` and MLflow, so that a sweep can resume."""

import json
import logging
from typing import Any, NamedTuple

import optuna
from ray.tune.search import Searcher
from ray.tune.search.optuna import OptunaSearch

from plumeforge.cluster.cache.hashing import hash_value
from plumeforge.cluster.cache.stages import read_metric_history, sort_topologically, write_metric_history
from plumeforge.cluster.execution.runner import StageRunner
from plumeforge.cluster.execution.worker_errors import WorkerError
from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.tracking.entries import RunStatus
from plumeforge.cluster.tracking.runs import MlflowRun
from plumeforge.errors import PlumeforgeError, ProcessingError
from plumeforge.tune.planning import TrialPlan, TrialPlanner
from plumeforge.tune.records import TrialRecord, TrialStatus, TrialStore
from plumeforge.tune.spaces import SweepSettings
from plumeforge.tune.trial import FINAL_RUNG, write_trial_plan

logger = logging.getLogger(__name__)

MLFLOW_STATUSES: dict[TrialStatus, RunStatus] = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
RANDOM_STARTUP_TRIAL_COUNT = 4
SEED_STRIDE = 100_003
"""The distance between the sampler seeds of consecutive recipe seeds. A resumed sweep adds its trial count."""


def is_complete(record: TrialRecord) -> bool:
    """Return whether the trial needn't run again. A failed one is retried."""
    return record["status"] in ("finished", "stopped")


def create_optuna_search(settings: SweepSettings, seed: int, records: list[TrialRecord]) -> OptunaSearch:
    """Return a searcher that knows the complete `records`, and first proposes the others again, then any grid."""
    sampler_seed = (seed * SEED_STRIDE + len(records)) % 2**32
    sampler: optuna.samplers.BaseSampler = optuna.samplers.RandomSampler(sampler_seed)
    if settings.search == "optuna":
        sampler = optuna.samplers.TPESampler(seed=sampler_seed, n_startup_trials=RANDOM_STARTUP_TRIAL_COUNT)
    queued_values = [record["values"] for record in records if not is_complete(record)]
    queued_values += settings.list_grid_points()[len(records) :]
    search = OptunaSearch(
        OptunaSearch.convert_search_space(settings.create_param_space()),
        metric="objective",
        mode=settings.mode,
        sampler=sampler,
        points_to_evaluate=list(map(settings.to_tune_config, queued_values)),
    )
    for record in filter(is_complete, records):
        search.add_evaluated_point(
            settings.to_tune_config(record["values"]),
            record["objective"],
            pruned=record["status"] == "stopped",
            intermediate_values=record.get("rungs"),
        )
    return search


class _ActiveTrial(NamedTuple):
    record: TrialRecord
    plan: TrialPlan
    run: MlflowRun


class ResumableSearcher(Searcher):
    """Proposes the trials that `trials_path` doesn't record as complete, and plans each one on the driver."""

    def __init__(
        self,
        settings: SweepSettings,
        planner: TrialPlanner,
        base_plan: TrialPlan,
        runner: StageRunner,
        trials_path: StoragePath,
        parent_run: MlflowRun,
    ):
        super().__init__(metric="objective", mode=settings.mode)
        self._settings = settings
        self._planner = planner
        self._runner = runner
        self._parent_run = parent_run
        self._store = TrialStore(trials_path, _compute_sweep_key(settings, base_plan))
        self._search = create_optuna_search(settings, base_plan.recipe.seed, self.records)
        self._active_trials: dict[str, _ActiveTrial] = {}
        self.errors_by_number: dict[int, PlumeforgeError] = {}

        complete_trials = list(filter(is_complete, self.records))
        complete_numbers = {record["number"] for record in complete_trials}
        self.pending_numbers = [number for number in range(settings.trial_count) if number not in complete_numbers]
        for record in complete_trials:  # Each invocation has a new parent run, which must list every trial.
            trial_run = self._start_trial_run(record)
            stage_directory = self._get_training_directory(planner(record["values"]))
            trial_run.log_new_metrics(read_metric_history(stage_directory), stage_directory)
            self._end_trial(record, trial_run)

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its searcher, but this one resumes from `trials.json`.

    @property
    def records(self) -> list[TrialRecord]:
        """The records of the trials that have started, in order, up to the sweep's trial count."""
        return self._store.records[: self._settings.trial_count]

    def set_search_properties(self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any) -> bool:
        """Accept the tuner's `param_space`, which is the space that this searcher was created with."""
        return True

    def suggest(self, trial_id: str) -> dict[str, Any] | str:
        """Return the configuration of the next pending trial that can be planned, or `Searcher.FINISHED`."""
        while self.pending_numbers:
            number = self.pending_numbers.pop(0)
            config = self._search.suggest(str(number))
            assert config is not None
            record = TrialRecord(number=number, values=self._settings.from_tune_config(config), status="running")
            self._store.save_record(record)
            trial_run = self._start_trial_run(record)
            try:
                plan = self._planner(record["values"])
                self._run_driver_stages(plan)
            except PlumeforgeError as error:
                self._mark_failed(record, error)
                self._end_trial(record, trial_run)
            else:
                self._active_trials[trial_id] = _ActiveTrial(record, plan, trial_run)
                write_trial_plan(self._runner.cache, trial_id, plan)
                return config
        return Searcher.FINISHED

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        """Record the trial's score at a rung, and log its new training metrics."""
        trial = self._active_trials[trial_id]
        self._record_rung(trial.record, result)
        trial.run.log_new_metrics(json.loads(result["metric_history"]), self._get_training_directory(trial.plan))

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        """Record the trial's outcome. `result` is its last report, which Tune flattens to keys such as `val/Ra`."""
        record, plan, trial_run = self._active_trials.pop(trial_id)
        if result and "error" in result:
            self._mark_failed(record, WorkerError.model_validate_json(result["error"]).to_exception())
        elif error or not result:
            self._mark_failed(record, ProcessingError("the trial crashed; its traceback is in the log"))
        else:
            self._record_rung(record, result)
            metrics = {name.removeprefix("val/"): value for name, value in result.items() if name.startswith("val/")}
            record["status"] = "finished" if metrics else "stopped"
            record["objective"] = result["objective"]
            if metrics:
                record["val"] = metrics
            # Without a result, Optuna records the trial as pruned, and ranks it below the finished ones.
            self._search.on_trial_complete(str(record["number"]), result if metrics else None)
        if result:
            metric_history = json.loads(result.get("metric_history", "[]"))
            trial_run.log_new_metrics(metric_history, self._get_training_directory(plan))
            if record["status"] == "stopped" and not plan.training_stage.is_finished(self._runner.cache):
                write_metric_history(self._get_training_directory(plan), metric_history)  # For a resumed sweep.
        self._end_trial(record, trial_run)

    def _record_rung(self, record: TrialRecord, result: dict[str, Any]) -> None:
        if len(record.get("rungs", [])) < result["rung"] < FINAL_RUNG:
            record.setdefault("rungs", []).append(result["objective"])
            # As in `add_evaluated_point`, Optuna's steps count from 0.
            self._search.on_trial_result(str(record["number"]), result | {"training_iteration": result["rung"] - 1})

    def _run_driver_stages(self, plan: TrialPlan) -> None:
        """Run the plan's unfinished stages that read the user's files, which a trial's actor may not see."""
        self._runner.run(
            stage
            for stage in sort_topologically(plan.target_stages)
            if stage.driver_only_arguments and not stage.is_finished(self._runner.cache)
        )

    def _mark_failed(self, record: TrialRecord, error: PlumeforgeError) -> None:
        record["status"] = "failed"
        record["error"] = str(error)
        self.errors_by_number[record["number"]] = error
        self._search.on_trial_complete(str(record["number"]), error=True)

    def _start_trial_run(self, record: TrialRecord) -> MlflowRun:
        trial_run = self._parent_run.create_child(f"trial {record['number']}", "trial")
        trial_run.log_params(record["values"])
        return trial_run

    def _get_training_directory(self, plan: TrialPlan) -> StoragePath:
        return plan.training_stage.get_output_path(self._runner.cache)

    def _end_trial(self, record: TrialRecord, trial_run: MlflowRun) -> None:
        status = record["status"]
        # A stopped trial's score is on another scale, so it would mislead in the same column.
        objective_name = "objective" if status == "finished" else "AUC_when_stopped"
        trial_run.log_metrics({"val": record.get("val"), objective_name: record.get("objective")})
        trial_run.close(MLFLOW_STATUSES[status])
        self._store.save_record(record)
        if status == "failed":
            logger.warning("%-8s trial %d: %s", status, record["number"], record["error"])
        else:
            metric_name = self._settings.objective if status == "finished" else "AUC so far"
            logger.info("%-8s trial %d: %s %.1f", status, record["number"], metric_name, record["objective"])


def _compute_sweep_key(settings: SweepSettings, base_plan: TrialPlan) -> str:
    """Hash the search, data, code and recipe. Trials are comparable, and so reused, only while all are unchanged."""
    search_settings = settings.model_dump(mode="json", include={"space", "search", "objective"})
    threshold_settings = base_plan.recipe.threshold.model_dump(mode="json")
    return hash_value([search_settings, threshold_settings, [stage.key for stage in base_plan.target_stages]])
