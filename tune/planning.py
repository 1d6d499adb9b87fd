"""Planning a sweep's trials on the driver, and finding the stages that they have in common."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from plumeforge.cluster.cache.stages import Stage, sort_topologically
from plumeforge.errors import InputError
from plumeforge.pipelines.recipes.documents import merge_mappings, unflatten_keys
from plumeforge.pipelines.recipes.loading import load_recipe
from plumeforge.pipelines.recipes.schema import Recipe
from plumeforge.pipelines.studies.data_sources import DataSources
from plumeforge.pipelines.studies.planning import plan_study
from plumeforge.pipelines.studies.results import CALIBRATION_SETS
from plumeforge.pipelines.studies.study import Study
from plumeforge.tune.spaces import SweepSettings, TrialValues

UNAVAILABLE_DETECTION_OBJECTIVES = ("CD",)
UNAVAILABLE_CLASSIFICATION_OBJECTIVES = ("AP", "AP50", "delay")


@dataclass(frozen=True)
class TrialPlan:
    """A trial's recipe and stage graph. Only the driver can create one, because that reads the user's files."""

    recipe: Recipe
    study: Study

    @property
    def arm_name(self) -> str:
        return next(reversed(self.study.arms))

    @property
    def training_stage(self) -> Stage:
        """The stage whose metrics go to ASHA and MLflow."""
        return self.study.arms[self.arm_name][0].model

    @property
    def target_stages(self) -> list[Stage]:
        """The stages that the objective needs. None of them reads the test split."""
        return self.study.get_scoring_stages(*CALIBRATION_SETS)


TrialPlanner = Callable[[TrialValues], TrialPlan]


def plan_trial(
    settings: SweepSettings, fixed_values: dict[str, Any], sources: DataSources, values: TrialValues
) -> TrialPlan:
    """Plan the last arm of the sweep's recipe, with `fixed_values` and then the trial's `values` applied."""
    recipe = load_recipe(settings.recipe, changes=merge_mappings(fixed_values, unflatten_keys(values)))
    study = plan_study(recipe, sources)
    if len(study.arms) > 1:
        last_arm = next(reversed(study.arms)).rpartition("/")[2]
        recipe = recipe.model_copy(update={"arms": [last_arm], "compare": {}})
        study = plan_study(recipe, sources)

    if "val" not in study.sets or _lacks_val_class(recipe, sources):
        raise InputError("a sweep needs data.val, with smoke and clear images, to compare trials on")
    is_detection = recipe.study == "detection"
    unavailable_objectives = UNAVAILABLE_DETECTION_OBJECTIVES if is_detection else UNAVAILABLE_CLASSIFICATION_OBJECTIVES
    if settings.objective in unavailable_objectives:
        raise InputError(f"objective: a {recipe.study} study has no {settings.objective}")
    return TrialPlan(recipe, study)


def _lacks_val_class(recipe: Recipe, sources: DataSources) -> bool:
    """Return True if `data.val` is set and lacks either smoke or clear frames."""
    if not recipe.data.val:
        return False
    labels = {frame.label for frame in sources.read_frames(recipe.data, recipe.data.val)}
    return len(labels - {"faint"}) < 2


def probe_search_space(settings: SweepSettings, planner: TrialPlanner) -> list[TrialPlan]:
    """Return plans that vary every swept key, and raise InputError for a key that can't affect the objective."""
    return [plan for key in settings.space for plan in _probe_key(settings, planner, key)]


def find_shared_stages(plans: list[TrialPlan]) -> list[Stage]:
    """Return the stages that all `plans` need, inputs first."""
    stage_lists = [sort_topologically(plan.target_stages) for plan in plans]
    shared_keys = set.intersection(*({stage.key for stage in stages} for stages in stage_lists))
    return [stage for stage in stage_lists[0] if stage.key in shared_keys]


def _probe_key(settings: SweepSettings, planner: TrialPlanner, key: str) -> list[TrialPlan]:
    """Plan each representative value of `key` at successive base points, until the values make a difference."""
    plans: list[TrialPlan] = []
    errors: list[InputError] = []
    for base_values in _list_base_points(settings, key):
        fingerprints = set()
        for value in settings.get_representative_values(key):
            try:
                plan = planner(base_values | {key: value})
            except InputError as error:  # An invalid value fails its own trials, not the whole sweep.
                errors.append(error)
            else:
                plans.append(plan)
                fingerprints.add(_compute_fingerprint(plan, settings.objective))
        if len(fingerprints) > 1 or (fingerprints and errors):
            return plans
    if errors:
        raise errors[0]
    raise InputError(f"{key} can't change this recipe's {settings.objective} on val, so it can't be swept")


def _list_base_points(settings: SweepSettings, key: str) -> list[TrialValues]:
    """Return the first point of the space, then the points that differ from it in one key other than `key`.

    A key may matter only for one value of another, as `detector.trunk` does for `detector.model`.
    """
    first_point = {name: settings.get_representative_values(name)[0] for name in settings.space}
    points = [first_point]
    for name in settings.space:
        if name != key:
            points.extend(first_point | {name: value} for value in settings.get_representative_values(name)[1:])
    return points


def _compute_fingerprint(plan: TrialPlan, objective: str) -> Hashable:
    """Return a value that is equal for two plans that must reach the same objective."""
    uses_threshold = objective in ("Ra", "delay") and plan.recipe.study == "detection"
    threshold_settings = plan.recipe.threshold if uses_threshold else None
    return threshold_settings, tuple(stage.key for stage in plan.target_stages)
