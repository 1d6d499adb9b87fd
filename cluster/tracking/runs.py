"""The driver's interface to MLflow. Each call sends an entry to the `mlflow_writer` process and returns at once."""

import logging
import os
import pickle
import re
import socket
import subprocess
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any
from urllib.parse import unquote, urlsplit

import psutil
from pydantic_core import to_jsonable_python

import plumeforge
from plumeforge.cluster.cache.stages import MANIFEST_FILE, Metrics, Stage, StageUpdate
from plumeforge.cluster.console import is_terminal_attached
from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.subprocesses import start_module_process
from plumeforge.cluster.tracking.database import get_artifact_uri, get_sqlite_uri
from plumeforge.cluster.tracking.entries import (
    HOST_TAG,
    OUTPUT_DIRECTORY_TAG,
    OWNER_TAGS,
    RUN_KIND_TAG,
    USER_TAG,
    CreateRun,
    EndRun,
    Entry,
    LogArtifact,
    LogDataset,
    LogMetrics,
    LogModel,
    LogParams,
    RunStatus,
)

logger = logging.getLogger(__name__)

VERSION_TAG_PACKAGES = ("torch", "timm", "ray", "mlflow", "ultralytics", "numpy")
IMAGE_SUFFIXES = (".jpg", ".png")
MAX_DIGEST_LENGTH = 32


class MlflowRun:
    """An open MLflow run. Get one from `start_run` or `create_child`."""

    def __init__(
        self, pipe: IO[bytes], staging_directory: Path, name: str, tags: dict[str, str], parent_key: str | None = None
    ):
        self._pipe = pipe
        self._staging_directory = staging_directory
        self._tags = tags
        self._key = uuid.uuid4().hex
        self._children: list[MlflowRun] = []
        self._runs_by_stage_key: dict[str, MlflowRun] = {}
        self._logged_steps: set[int] = set()
        self._logged_image_names: set[str] = set()
        self._is_closed = False
        self._send_entry(CreateRun(self._key, name, parent_key, tags))

    def create_child(self, name: str, kind: str) -> MlflowRun:
        """Start a nested run, tagged with its `kind`: "stage", "arm" or "trial"."""
        tags = {name: self._tags[name] for name in OWNER_TAGS} | {RUN_KIND_TAG: kind}
        child = MlflowRun(self._pipe, self._staging_directory, name, tags, self._key)
        self._children.append(child)
        return child

    def log_params(self, values: Mapping[str, Any]) -> None:
        """Log nested `values` as strings, under names such as `detector.steps`."""
        flat_values = _flatten_mapping(to_jsonable_python(values), ".")
        self._send_entry(LogParams(self._key, {_clean_name(name): str(value) for name, value in flat_values.items()}))

    def log_metrics(self, values: Mapping[str, Any], step: int = 0) -> None:
        """Log the numbers among nested `values`, under names such as `val/Ra`. Other values are skipped."""
        metrics = {
            _clean_name(name): float(value)
            for name, value in _flatten_mapping(values, "/").items()
            if isinstance(value, int | float)
        }
        self._send_entry(LogMetrics(self._key, metrics, step, time.time()))

    def log_artifact(self, name: str, data: bytes) -> None:
        """Log `data` as a file called `name`."""
        staged_file = StoragePath(str(self._staging_directory / uuid.uuid4().hex / name))
        staged_file.write(data)
        self._send_entry(LogArtifact(self._key, staged_file.path))

    def log_model(self, model_directory: Path, code_path: Path, signature: dict[str, Any]) -> None:
        """Log the pyfunc model that the script `code_path` defines, with `model_directory` as its artifact `model`.

        `signature` maps "inputs" and "outputs" to lists of MLflow column specifications.
        """
        # Plumeforge is omitted, because a package index might serve an unrelated package under its name.
        requirements = [f"mlflow=={version('mlflow')}"]
        self._send_entry(LogModel(self._key, str(model_directory), str(code_path), signature, requirements))

    def log_new_metrics(self, metric_history: list[Metrics], stage_directory: StoragePath) -> None:
        """Log the points of `metric_history`, and the images in `stage_directory`, that this run hasn't logged yet."""
        for point in metric_history:
            step = int(point["step"])
            if step not in self._logged_steps:
                self._logged_steps.add(step)
                self.log_metrics({"train": {name: value for name, value in point.items() if name != "step"}}, step)
        for name in stage_directory.list_names():
            if name.endswith(IMAGE_SUFFIXES) and name not in self._logged_image_names:
                self._logged_image_names.add(name)
                self.log_artifact(name, (stage_directory / name).read())

    def log_stage(self, update: StageUpdate) -> None:
        """Update the nested run of a stage, and end that run once the stage is finished."""
        stage = update.stage
        if stage.key not in self._runs_by_stage_key:
            self._runs_by_stage_key[stage.key] = self._create_stage_run(stage)
        stage_run = self._runs_by_stage_key[stage.key]
        stage_run.log_new_metrics(update.metric_history, update.output_path)
        if update.is_finished and not stage_run._is_closed:
            manifest = (update.output_path / MANIFEST_FILE).read_json()
            stage_run.log_metrics({"seconds": manifest["seconds"], **manifest["summary"]})
            stage_run.close()

    def close(self, status: RunStatus = "FINISHED") -> None:
        """End this run, and any nested run that is still open, with `status`. Later calls do nothing."""
        if self._is_closed:
            return
        for child in self._children:
            child.close(status)
        self._is_closed = True
        self._send_entry(EndRun(self._key, status))

    def _create_stage_run(self, stage: Stage) -> MlflowRun:
        stage_run = self.create_child(stage.name, "stage")
        stage_run.log_params({**stage.settings, "key": stage.key})
        if stage.external_input_hash:
            self._send_entry(LogDataset(self._key, stage.name, stage.external_input_hash[:MAX_DIGEST_LENGTH]))
        return stage_run

    def _send_entry(self, entry: Entry) -> None:
        with suppress(BrokenPipeError):  # `start_run` reports a crashed writer at the end.
            self._pipe.write(pickle.dumps(entry))
            self._pipe.flush()


@contextmanager
def start_run(output_directory: Path, name: str) -> Iterator[MlflowRun]:
    """Start a parent run at `MLFLOW_TRACKING_URI` or, if that is unset, in a database in `output_directory`.

    On exit, end the run and wait until every entry is written. A failure of MLflow only logs a warning.
    """
    tags = _get_version_tags() | {
        OUTPUT_DIRECTORY_TAG: str(output_directory),
        HOST_TAG: socket.gethostname(),
        USER_TAG: psutil.Process().username(),
        RUN_KIND_TAG: "run",
    }
    with TemporaryDirectory(prefix="plumeforge-") as staging_directory:
        failure_report_path = Path(staging_directory, "failure.txt")
        mlflow_writer = _start_writer(output_directory, failure_report_path)
        assert mlflow_writer.stdin
        run = MlflowRun(mlflow_writer.stdin, Path(staging_directory), name, tags)
        status: RunStatus = "KILLED"  # Remains after KeyboardInterrupt or SystemExit.
        try:
            yield run
            status = "FINISHED"
        except Exception:
            status = "FAILED"
            raise
        finally:
            run.close(status)
            mlflow_writer.communicate()
            if mlflow_writer.returncode:
                _warn_of_failure(failure_report_path, mlflow_writer.returncode)


def _start_writer(output_directory: Path, failure_report_path: Path) -> subprocess.Popen[bytes]:
    arguments = [str(failure_report_path)]
    tracking_uri = os.environ.get("MLFLOW_TRACKING_URI")
    if not tracking_uri:
        tracking_uri = get_sqlite_uri(output_directory)
        arguments.append(get_artifact_uri(output_directory))
    # Under the Python API, MLflow's own messages and progress bars would reach the caller's streams.
    output = None if is_terminal_attached() else subprocess.DEVNULL
    return start_module_process(
        "plumeforge.cluster.tracking.mlflow_writer",
        *arguments,
        variables=_build_writer_variables(tracking_uri),
        start_new_session=True,  # Ctrl-C mustn't reach the writer, which has to end the runs.
        cwd=output_directory,
        stdout=output,
        stderr=output,
    )


def _build_writer_variables(tracking_uri: str) -> dict[str, str]:
    variables = {
        "MLFLOW_TRACKING_URI": tracking_uri,
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
        "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
        "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    }
    url = urlsplit(tracking_uri)
    if url.scheme in ("http", "https") and url.username:
        # Credentials move out of the URI, because MLflow's errors quote it.
        host_and_port = url.netloc.rpartition("@")[2]
        variables["MLFLOW_TRACKING_URI"] = url._replace(netloc=host_and_port).geturl()
        variables["MLFLOW_TRACKING_USERNAME"] = unquote(url.username)
        variables["MLFLOW_TRACKING_PASSWORD"] = unquote(url.password or "")
    return variables


def _warn_of_failure(failure_report_path: Path, exit_status: int) -> None:
    cause = failure_report_path.read_text() if failure_report_path.exists() else f"with exit status {exit_status}"
    logger.warning("MLflow logging failed %s. The results are unaffected; rerun the command to log them.", cause)


def _get_version_tags() -> dict[str, str]:
    tags = {f"version.{package}": version(package) for package in VERSION_TAG_PACKAGES}
    tags["version.plumeforge"] = plumeforge.__version__
    repository_root = Path(plumeforge.__file__).parent.parent
    if (repository_root / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            commit = subprocess.check_output(["git", "-C", str(repository_root), "rev-parse", "HEAD"], text=True)
            tags["mlflow.source.git.commit"] = commit.strip()
    return tags


def _clean_name(name: str) -> str:
    """Replace the characters, such as `+`, for which MLflow would reject a whole batch of parameters or metrics."""
    return re.sub(r"[^\w. /-]", "_", name)


def _flatten_mapping(values: Mapping[str, Any], separator: str, prefix: str = "") -> dict[str, Any]:
    flat_values: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            flat_values |= _flatten_mapping(value, separator, f"{prefix}{name}{separator}")
        else:
            flat_values[f"{prefix}{name}"] = value
    return flat_values
