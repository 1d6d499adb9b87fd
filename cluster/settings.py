"""The base class of all settings, and the settings of resources and training schedules."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidatorFunctionWrapHandler, field_validator

MAX_WORKER_COUNT = 100_000
MIN_GPU_FRACTION = 0.01


def _check_gpu_count(gpu_count: float) -> float:
    if not (gpu_count.is_integer() or MIN_GPU_FRACTION <= gpu_count < 1):
        raise ValueError(f"expected a whole number of GPUs, or a fraction from {MIN_GPU_FRACTION} to 1")
    return gpu_count


GpuCount = Annotated[float, Field(ge=0, le=64), AfterValidator(_check_gpu_count)]
StepCount = Annotated[int, Field(ge=1, le=100_000_000)]
BatchSize = Annotated[int, Field(ge=1, le=65_536)]


class Settings(BaseModel):
    """Validated, immutable settings. An unknown key is an error, and a field's docstring is its user documentation."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

    @field_validator("*", mode="wrap")
    @classmethod
    def _reject_boolean_as_number(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        validated = validate(value)
        if isinstance(value, bool) and not isinstance(validated, bool):  # pydantic converts true to 1.
            raise ValueError("expected a number")
        return validated


class ComputeSettings(Settings):
    """Resources to request from Ray. None of them is part of a stage's cache key."""

    cpus: int | None = Field(default=None, ge=1, le=4096)
    """CPUs that the embedded Ray cluster declares. Null uses all; an external cluster ignores it."""
    workers: int | None = Field(default=None, ge=1, le=MAX_WORKER_COUNT)
    """Workers that train one model, up to its batch size. Null divides the GPUs among the models that can train at
    the same time, or gives each model one worker if there are none."""
    gpus_per_worker: GpuCount | None = None
    """GPUs per training worker, whole or a fraction of one. Null means 1 if the cluster has GPUs."""
    data_workers: int | None = Field(default=None, ge=1, le=MAX_WORKER_COUNT)
    """Maximum number of workers that simulate, render, composite and score. Null means one per CPU."""
    render_gpus: GpuCount | None = None
    """GPUs per data worker that can use one; 0 keeps them on CPUs. Null means 0.25 if the cluster has GPUs,
    but 0 for simulating and rendering if that would leave over half of the CPUs idle."""
    pixel_cache_gb: float | None = Field(default=None, ge=0, le=100_000)
    """Memory on its device in which each worker that trains a detector keeps decoded frames. Null means an eighth of
    the worker's part of a GPU, or 1 on a CPU."""
    checkpoint_s: float = Field(default=60, gt=0, le=1_000_000)
    """Seconds between training checkpoints, and so the most work that a lost worker costs."""
    wait_s: float = Field(default=900, gt=0, le=1_000_000)
    """Seconds to wait for the nodes that a stage needs, while they start or after they are lost."""


class ScheduleSettings(Settings):
    """Settings of every training stage. The batch size is global, so the worker count does not change the recipe."""

    steps: StepCount = 1000
    """Optimizer steps."""
    batch: BatchSize = 16
    """Samples per step, over all workers."""
    averaging: float = Field(default=0, ge=0, le=1)
    """Time constant of a moving average of the weights, as a fraction of `steps`. 0 keeps the last weights."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Precision of the forward pass in training. `auto` is bf16 on hardware that supports it."""
