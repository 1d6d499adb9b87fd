"""The entries that the driver sends to the MLflow writer process.

`run_key` is the driver's name for a run. MLflow assigns the run ID later, and only the writer knows it.
"""

from dataclasses import dataclass
from typing import Any, Literal

OUTPUT_DIRECTORY_TAG = "plumeforge.out"
HOST_TAG = "plumeforge.host"
USER_TAG = "mlflow.user"
OWNER_TAGS = (OUTPUT_DIRECTORY_TAG, HOST_TAG, USER_TAG)
"""Runs that agree in these come from one output directory, which only one command can use at a time."""
RUN_KIND_TAG = "plumeforge.kind"

RunStatus = Literal["FINISHED", "FAILED", "KILLED"]


@dataclass(frozen=True)
class CreateRun:
    run_key: str
    name: str
    parent_key: str | None
    tags: dict[str, str]


@dataclass(frozen=True)
class LogParams:
    run_key: str
    values: dict[str, str]


@dataclass(frozen=True)
class LogMetrics:
    run_key: str
    values: dict[str, float]
    step: int
    timestamp_s: float


@dataclass(frozen=True)
class LogArtifact:
    run_key: str
    path: str


@dataclass(frozen=True)
class LogDataset:
    run_key: str
    name: str
    digest: str


@dataclass(frozen=True)
class LogModel:
    run_key: str
    model_directory: str
    code_path: str
    signature: dict[str, Any]
    requirements: list[str]


@dataclass(frozen=True)
class EndRun:
    run_key: str
    status: RunStatus


Entry = CreateRun | LogParams | LogMetrics | LogArtifact | LogDataset | LogModel | EndRun
