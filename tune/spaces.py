"""A sweep's settings: the recipe, the search space and the search algorithm."""

import itertools
import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, model_validator
from ray import tune

from plumeforge.cluster.settings import Settings
from plumeforge.pipelines.recipes.documents import (
    find_yaml_file,
    merge_mappings,
    parse_overrides,
    read_yaml,
    unflatten_keys,
)
from plumeforge.pipelines.recipes.loading import RECIPE_DIRECTORY
from plumeforge.pipelines.recipes.validation import validate_settings

SWEEP_DIRECTORY = Path(__file__).parent
DEFAULT_TRIAL_COUNT = 8
MAX_TRIAL_COUNT = 10_000

TrialValues = dict[str, Any]
"""One point of the search space: a value for each swept recipe key, such as `detector.steps`."""


class NumericRange(Settings):
    """A closed interval to sample from."""

    low: float
    """The smallest value."""
    high: float
    """The largest value."""
    log: bool = False
    """Sample on a logarithmic scale."""
    integer: bool = False
    """Sample only integers."""

    @model_validator(mode="after")
    def _check_bounds(self) -> NumericRange:
        if self.low >= self.high:
            raise ValueError(f"low must be less than high; got low={self.low:g}, high={self.high:g}")
        if self.log and self.low <= 0:
            raise ValueError(f"log: true requires low > 0; got low={self.low:g}")
        return self


Choices = Annotated[list[Any], Field(min_length=2)]
TrialCount = Annotated[int, Field(gt=0, le=MAX_TRIAL_COUNT)]


class SweepSettings(Settings):
    """The contents of a sweep's YAML file."""

    recipe: str
    """The name of a shipped recipe, or the path of a recipe file."""
    set: dict[str, Any] = {}
    """Recipe keys that are fixed for every trial."""
    trial_only: dict[str, Any] = {}
    """Recipe keys that make the trials cheaper. The best trial's values are then trained again without them."""
    space: Annotated[dict[str, NumericRange | Choices], Field(min_length=1)]
    """A range or a list of choices for each recipe key to search."""
    search: Literal["grid", "random", "optuna"] = "optuna"
    """The search algorithm. `optuna` is the tree-structured Parzen estimator."""
    trials: TrialCount | None = None
    """The number of trials: by default the whole grid, or 8."""
    objective: Literal["AUC", "Ra", "AP", "AP50", "CD", "delay"] = "AUC"
    """The metric to maximise on the val split, or `delay`, the mean minutes to alarm, to minimise."""
    asha: bool = True
    """Stop poor trials of a detection study early, by asynchronous successive halving. Not for `delay`."""
    concurrency: TrialCount | None = None
    """The maximum number of simultaneous trials: by default, as many as the cluster can run."""

    @model_validator(mode="after")
    def _check_grid(self) -> SweepSettings:
        if self.search != "grid":
            return self
        range_keys = [key for key, domain in self.space.items() if isinstance(domain, NumericRange)]
        if range_keys:
            raise ValueError(f"a grid needs a list of values for every key; got a range for {', '.join(range_keys)}")
        if self.trial_count > MAX_TRIAL_COUNT:
            raise ValueError(f"the grid has {self.trial_count} trials, and the limit is {MAX_TRIAL_COUNT}")
        return self

    @property
    def trial_count(self) -> int:
        if self.search != "grid":
            return self.trials or DEFAULT_TRIAL_COUNT
        grid_size = math.prod(len(self.get_representative_values(key)) for key in self.space)
        return min(grid_size, self.trials or grid_size)

    def get_representative_values(self, key: str) -> list[Any]:
        """Return the choices of `key`, or both bounds of its range."""
        domain = self.space[key]
        if isinstance(domain, list):
            return domain
        return [int(domain.low), int(domain.high)] if domain.integer else [domain.low, domain.high]

    @property
    def mode(self) -> Literal["min", "max"]:
        return "min" if self.objective == "delay" else "max"

    def list_grid_points(self) -> list[TrialValues]:
        """Return the trials of a grid search, with the last key varying fastest. Any other search has none."""
        if self.search != "grid":
            return []
        grid = itertools.product(*map(self.get_representative_values, self.space))
        return [dict(zip(self.space, point, strict=True)) for point in itertools.islice(grid, self.trial_count)]

    def create_param_space(self) -> dict[str, Any]:
        """Return the space as Ray Tune's domains, under the recipe's keys."""
        return {key: self._create_domain(key) for key in self.space}

    def _create_domain(self, key: str) -> Any:
        domain = self.space[key]
        if isinstance(domain, list):
            return tune.choice(list(map(_to_scalar, domain)))
        low, high = self.get_representative_values(key)
        if domain.integer:  # Tune's upper bound is exclusive.
            return (tune.lograndint if domain.log else tune.randint)(low, high + 1)
        return (tune.loguniform if domain.log else tune.uniform)(low, high)

    def to_tune_config(self, values: TrialValues) -> dict[str, Any]:
        """Return `values` as a point of `create_param_space`."""
        return {key: _to_scalar(value) for key, value in values.items()}

    def from_tune_config(self, config: dict[str, Any]) -> TrialValues:
        """Return the recipe values of a point of `create_param_space`."""
        values = {}
        for key, domain in self.space.items():
            choices = domain if isinstance(domain, list) else [config[key]]
            values[key] = next(choice for choice in choices if _to_scalar(choice) == config[key])
        return values


def _to_scalar(value: Any) -> Any:
    """Return a list or a mapping as JSON, because Optuna's choices must be scalars."""
    return json.dumps(value, default=str) if isinstance(value, list | dict) else value


class FixedValues(NamedTuple):
    """The nested recipe values that a sweep doesn't search."""

    trials: dict[str, Any]
    winner: dict[str, Any]
    """Those of the final run, which has no `trial_only` values."""


def load_sweep(sweep: str | Path, overrides: Iterable[str]) -> tuple[SweepSettings, FixedValues]:
    """Load a sweep by name or path, and return its settings and its fixed recipe values.

    A `key=value` override applies to the sweep if `key` is one of its fields, such as `trials`, and else to the recipe.
    """
    sweep_path = find_yaml_file(sweep, SWEEP_DIRECTORY)
    all_overrides = parse_overrides(overrides)
    sweep_keys = SweepSettings.model_fields.keys() - {"set"}
    sweep_overrides = {key: value for key, value in all_overrides.items() if key in sweep_keys}
    recipe_overrides = {key: value for key, value in all_overrides.items() if key not in sweep_keys}
    settings = validate_settings(SweepSettings, read_yaml(sweep_path) | sweep_overrides, sweep)

    recipe_path = sweep_path.parent / settings.recipe
    if not recipe_path.is_file():
        recipe_path = find_yaml_file(settings.recipe, RECIPE_DIRECTORY)
    common_values = unflatten_keys(settings.set)
    trial_values = merge_mappings(common_values, unflatten_keys(settings.trial_only))
    fixed_values = FixedValues(
        trials=merge_mappings(trial_values, recipe_overrides), winner=merge_mappings(common_values, recipe_overrides)
    )
    return settings.model_copy(update={"recipe": str(recipe_path)}), fixed_values
