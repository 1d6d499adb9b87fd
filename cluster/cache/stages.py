"""A stage: a function from settings and input directories to one output directory, keyed by content."""

import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Concatenate, Protocol, cast

from pydantic_core import to_jsonable_python

from plumeforge.cluster.cache.hashing import hash_module_code, hash_value
from plumeforge.cluster.settings import ComputeSettings, ScheduleSettings
from plumeforge.cluster.storage import StoragePath

STAGE_FORMAT = 1
MANIFEST_FILE = "manifest.json"
METRIC_HISTORY_FILE = "curves.json"
CHECKPOINT_FILE = "checkpoint.pt"

type StageSummary = Mapping[str, Any]
"""The JSON values that a stage function returns for the report."""
type Metrics = dict[str, float]
"""A training's losses and validation scores at one `step`."""


class Scheduler(Protocol):
    """What a running stage needs from `execution.scheduling.StageScheduler`."""

    def raise_if_cancelled(self) -> None: ...
    def reserve_workers(self, allocation: Any, *, is_elastic: bool) -> AbstractContextManager[float]: ...


@dataclass(frozen=True)
class StageContext:
    """The first argument of a stage function: its output path, compute resources and progress callback."""

    output_path: StoragePath
    compute: ComputeSettings = field(default_factory=ComputeSettings)
    scheduler: Scheduler | None = None
    """With None the stage runs without Ray workers, as a sweep's trial does within its own resources."""
    report_progress: Callable[[int, int], None] = lambda completed, total: None
    publish_metric_history: Callable[[list[Metrics]], None] = lambda metric_history: None
    """Passes a training's metrics so far to the driver. Only the primary worker calls it."""
    report_metrics: Callable[[Metrics], None] = lambda metrics: None
    """Reports to Ray Train, so every training worker must call it equally often."""
    checkpoint_path: StoragePath | None = None
    """By default, `CHECKPOINT_FILE` in `output_path`."""
    validation: StoragePath | None = None
    """Frames that are scored during training, for a sweep's early stopping. They don't affect the weights."""
    queue_times_s: list[float] = field(default_factory=list)
    """How long the stage waited for others to release resources, which its manifest doesn't count."""

    def raise_if_cancelled(self) -> None:
        """Raise ProcessingError if another stage failed or the user interrupted the run."""
        if self.scheduler:
            self.scheduler.raise_if_cancelled()


@dataclass(frozen=True, eq=False)
class Stage:
    """A node of the stage graph. Create one with `define_stage`, whose arguments are type-checked."""

    name: str
    function: Callable[..., StageSummary | None]
    settings: Mapping[str, Any] = field(default_factory=dict)
    inputs: Mapping[str, Stage | list[Stage]] = field(default_factory=dict)
    external_input_hash: str = ""
    """The hash of what the stage reads from outside the cache, such as images or pretrained weights."""
    driver_only_arguments: Mapping[str, Any] = field(default_factory=dict)
    """Arguments that `external_input_hash` represents in the key."""
    trains: bool = False
    """Run on every Ray Train worker instead of the driver."""

    def __getstate__(self) -> dict[str, Any]:
        """Return the pickle state without `driver_only_arguments`, which refer to files that workers cannot read."""
        return vars(self) | {"key": self.key, "driver_only_arguments": {}}

    @property
    def output(self) -> StoragePath:
        """A placeholder argument for another stage, which receives this stage's output path when it runs."""
        return cast(StoragePath, self)

    @property
    def parents(self) -> list[Stage]:
        """The stages whose outputs this stage reads."""
        groups = (value if isinstance(value, list) else [value] for value in self.inputs.values())
        return [stage for group in groups for stage in group]

    @property
    def batch_size(self) -> int | None:
        """The batch size of the stage's training schedule, if it has one."""
        return next((value.batch for value in self.settings.values() if isinstance(value, ScheduleSettings)), None)

    @cached_property
    def key(self) -> str:
        """The hash of the code, settings and inputs that determine the output."""
        code = [self.function.__name__, hash_module_code(self.function.__module__)]
        input_keys = self._map_inputs(lambda stage: stage.key)
        return hash_value([code, to_jsonable_python(self.settings), input_keys, self.external_input_hash])

    def get_output_path(self, cache: StoragePath) -> StoragePath:
        """Return the stage's directory in `cache`."""
        return cache / f"{self.function.__name__}-{self.key}"

    def is_finished(self, cache: StoragePath) -> bool:
        """Return whether `cache` holds the stage's complete output."""
        output_path = self.get_output_path(cache)
        names = output_path.list_names()  # A listing, because NFS caches the absence of a single file.
        return MANIFEST_FILE in names and not list_lost_files(output_path, names)

    def resolve_arguments(self, cache: StoragePath) -> dict[str, Any]:
        """Return the keyword arguments of `function`, with every input replaced by its path in `cache`."""
        input_paths = self._map_inputs(lambda stage: stage.get_output_path(cache))
        return {**self.settings, **self.driver_only_arguments, **input_paths}

    def _map_inputs[T](self, convert: Callable[[Stage], T]) -> dict[str, T | list[T]]:
        return {
            name: [convert(stage) for stage in value] if isinstance(value, list) else convert(value)
            for name, value in self.inputs.items()
        }


@dataclass(frozen=True)
class StageUpdate:
    """The state of a stage when it starts, when its training progresses, or when it ends."""

    stage: Stage
    output_path: StoragePath
    metric_history: list[Metrics] = field(default_factory=list)
    is_finished: bool = False


@dataclass(frozen=True)
class _DriverOnlyArgument:
    value: object


def mark_driver_only[T](value: T) -> T:
    """Return a placeholder argument that keeps `value` out of a stage's key and pickle state."""
    return cast(T, _DriverOnlyArgument(value))


def get_outputs(stages: Iterable[Stage]) -> list[StoragePath]:
    """Return the `output` placeholders of `stages`."""
    return [stage.output for stage in stages]


def _is_stage_input(value: object) -> bool:
    items = value if isinstance(value, list) else [value]
    return all(isinstance(item, Stage) for item in items)


def define_stage[**P](
    name: str,
    function: Callable[Concatenate[StageContext, P], StageSummary | None],
    *,
    trains: bool = False,
    external_input_hash: str = "",
) -> Callable[P, Stage]:
    """Return a factory that takes the keyword arguments of `function` and creates its stage.

    mypy checks the arguments against the signature of `function`:

        define_stage("score", score_frames)(model=training.output, frames=test_set.output)
    """

    def create_stage(*args: P.args, **kwargs: P.kwargs) -> Stage:
        if args:
            raise TypeError(f"stage {name!r} takes keyword arguments only; got {len(args)} positional")
        settings: dict[str, Any] = {}
        inputs: dict[str, Any] = {}
        driver_only_arguments: dict[str, Any] = {}
        for parameter, value in kwargs.items():
            if isinstance(value, _DriverOnlyArgument):
                driver_only_arguments[parameter] = value.value
            elif _is_stage_input(value):
                inputs[parameter] = value
            else:
                settings[parameter] = value
        return Stage(name, function, settings, inputs, external_input_hash, driver_only_arguments, trains)

    return create_stage


def write_manifest(output_path: StoragePath, summary: StageSummary | None, start_time: float) -> None:
    """Write the manifest that marks `output_path` as finished. `start_time` is the stage's, in Unix seconds."""
    manifest = {
        "format": STAGE_FORMAT,
        "seconds": time.time() - start_time,
        "summary": summary or {},
        "files": [name for name in output_path.list_names() if name != CHECKPOINT_FILE and not name.startswith(".")],
    }
    (output_path / MANIFEST_FILE).write_json(manifest)


def list_lost_files(output_path: StoragePath, present_names: list[str]) -> set[str]:
    """Return the names that the manifest in `output_path` lists and `present_names` lacks."""
    return set((output_path / MANIFEST_FILE).read_json()["files"]) - set(present_names)


def write_metric_history(output_path: StoragePath, metric_history: list[Metrics]) -> None:
    """Store the metrics of a training that has finished or was stopped."""
    (output_path / METRIC_HISTORY_FILE).write_json({"points": metric_history})


def read_metric_history(output_path: StoragePath) -> list[Metrics]:
    """Read what `write_metric_history` stored, or return an empty list."""
    history_path = output_path / METRIC_HISTORY_FILE
    return history_path.read_json()["points"] if history_path.exists() else []


def read_summary(output_path: StoragePath) -> dict[str, Any]:
    """Read the return value of the stage function that wrote `output_path`."""
    return (output_path / MANIFEST_FILE).read_json()["summary"]


def sort_topologically(targets: Iterable[Stage]) -> list[Stage]:
    """Return `targets` and their ancestors without duplicates, with every stage after its inputs."""
    stages_by_key: dict[str, Stage] = {}

    def visit_stage(stage: Stage) -> None:
        if stage.key not in stages_by_key:
            for parent in stage.parents:
                visit_stage(parent)
            stages_by_key[stage.key] = stage

    for target in targets:
        visit_stage(target)
    return list(stages_by_key.values())
