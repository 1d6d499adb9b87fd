"""The child process that makes every MLflow call. It reads pickled entries from its stdin.

As a separate process it can't slow or crash training, it buffers entries during an outage, and it outlives a killed
parent long enough to end the runs that the parent left open.

Usage: python -m plumeforge.cluster.tracking.mlflow_writer FAILURE_REPORT_PATH [ARTIFACT_URI]
"""

import json
import logging
import os
import pickle
import queue
import re
import sys
import time
from collections import deque
from contextlib import suppress
from functools import cache
from http import HTTPStatus
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread

import mlflow
import psutil
from mlflow.entities import Dataset, DatasetInput, Metric, Param
from mlflow.exceptions import MlflowException
from mlflow.system_metrics.metrics.gpu_monitor import GPUMonitor

from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.tracking.database import DATABASE_FILE, get_sqlite_uri
from plumeforge.cluster.tracking.entries import (
    OWNER_TAGS,
    CreateRun,
    EndRun,
    Entry,
    LogArtifact,
    LogDataset,
    LogMetrics,
    LogModel,
    LogParams,
)

logger = logging.getLogger(__name__)

DEFAULT_EXPERIMENT_NAME = "plumeforge"
MAX_PARAM_LENGTH = 6000
MAX_CAUSE_LENGTH = 300
URI_PATTERN = re.compile(r"\S+://\S+")
"""Removed from error messages, because a URI may contain a password."""
IDLE_TIMEOUT_S = 1
RETRY_INTERVAL_S = 5
SYSTEM_METRICS_INTERVAL_S = 10
FINAL_ATTEMPT_COUNT = 2
NICENESS = 19
"""Ray's workers run at 15, and mustn't wait while MLflow creates its database."""


class MlflowWriter:
    """Turns entries into MLflow calls. `artifact_uri` is given for a run's own database, and None for a server."""

    def __init__(self, artifact_uri: str | None):
        self._artifact_uri = artifact_uri
        self.run_ids: dict[str, str] = {}
        self.open_run_keys: list[str] = []

    def write_entry(self, entry: Entry) -> None:
        """Make the MLflow calls for one entry."""
        if isinstance(entry, CreateRun):
            self._create_run(entry)
            return
        run_id = self.run_ids[entry.run_key]
        match entry:
            case LogParams():
                params = [Param(name, value[:MAX_PARAM_LENGTH]) for name, value in entry.values.items()]
                self._client.log_batch(run_id, params=params)
            case LogMetrics():
                timestamp_ms = int(entry.timestamp_s * 1000)
                metrics = [Metric(name, value, timestamp_ms, entry.step) for name, value in entry.values.items()]
                self._client.log_batch(run_id, metrics=metrics)
            case LogArtifact():
                self._client.log_artifact(run_id, entry.path)
            case LogDataset():
                self._client.log_inputs(run_id, [DatasetInput(Dataset(entry.name, entry.digest, "code", "{}"))])
            case LogModel():
                _log_model(run_id, entry)
            case EndRun():
                self._client.set_terminated(run_id, entry.status)
                self.open_run_keys.remove(entry.run_key)

    def _create_run(self, entry: CreateRun) -> None:
        if not self.run_ids:
            self._open_experiment()
            self._end_orphaned_runs(entry.tags)
        tags = dict(entry.tags)
        if entry.parent_key:
            tags["mlflow.parentRunId"] = self.run_ids[entry.parent_key]
        run = self._client.create_run(self._experiment_id, tags=tags, run_name=entry.name)
        self.run_ids[entry.run_key] = run.info.run_id
        self.open_run_keys.append(entry.run_key)

    def _open_experiment(self) -> None:
        if self._artifact_uri and not Path(DATABASE_FILE).exists():
            _create_database()
        self._client = mlflow.MlflowClient()
        requested_name = os.environ.get("MLFLOW_EXPERIMENT_NAME", DEFAULT_EXPERIMENT_NAME)
        # A deleted experiment keeps its name, and accepts no run.
        for name in chain([requested_name], (f"{requested_name}-{number}" for number in count(2))):
            experiment = self._client.get_experiment_by_name(name)
            if not experiment or experiment.lifecycle_stage == "active":
                break
            logger.warning("MLflow's experiment %r is deleted, so the next free name is used", name)
        if experiment:
            self._experiment_id = experiment.experiment_id
        else:
            self._experiment_id = self._client.create_experiment(name, self._artifact_uri)

    def _end_orphaned_runs(self, tags: dict[str, str]) -> None:
        """Mark as killed the runs of the same owner that are still open because their writer was killed too."""
        for run in self._client.search_runs([self._experiment_id], "attributes.status = 'RUNNING'"):
            if self._artifact_uri or all(run.data.tags.get(name) == tags[name] for name in OWNER_TAGS):
                self._client.set_terminated(run.info.run_id, "KILLED")


def _create_database() -> None:
    """Create the database in the working directory atomically. MLflow can't open a partly initialised one."""
    with TemporaryDirectory(prefix="plumeforge-") as temporary_directory:
        client = mlflow.MlflowClient(get_sqlite_uri(Path(temporary_directory)))
        client.get_experiment_by_name(DEFAULT_EXPERIMENT_NAME)  # The first query creates the tables.
        StoragePath.parse(DATABASE_FILE).write(Path(temporary_directory, DATABASE_FILE).read_bytes())


def _log_model(run_id: str, entry: LogModel) -> None:
    schemas = {direction: json.dumps(columns) for direction, columns in entry.signature.items()}
    with mlflow.start_run(run_id):
        mlflow.pyfunc.log_model(
            name="model",
            python_model=entry.code_path,
            artifacts={"model": entry.model_directory},
            signature=mlflow.models.ModelSignature.from_dict(schemas),
            pip_requirements=entry.requirements,
        )


class EntryBuffer:
    """Holds entries until MLflow accepts them or rejects them permanently, and keeps them in order."""

    def __init__(self, writer: MlflowWriter):
        self._writer = writer
        self.pending_entries: deque[Entry] = deque()
        self.dropped_count = 0
        self.last_failure = ""

    def flush_entries(self) -> None:
        """Write the pending entries, up to the first that fails with an error that a retry may fix."""
        while self.pending_entries:
            entry = self.pending_entries[0]
            try:
                self._writer.write_entry(entry)
            except Exception as error:  # No error of the store may end this process.
                self._record_failure(entry, error)
                if not _is_permanent(error):
                    return
                self.dropped_count += 1
            self.pending_entries.popleft()

    def drain_entries(self) -> None:
        """Make the last attempts to write the pending entries, and drop those that remain."""
        for _ in range(FINAL_ATTEMPT_COUNT):
            self.flush_entries()
        self.dropped_count += len(self.pending_entries)
        self.pending_entries.clear()

    def _record_failure(self, entry: Entry, error: Exception) -> None:
        if isinstance(error, KeyError):  # Its run was rejected, which is the failure to report.
            return
        cause = URI_PATTERN.sub("URI", " ".join(str(error).split()))[:MAX_CAUSE_LENGTH]
        failure = f"{type(entry).__name__}: {type(error).__name__}: {cause}"
        if failure != self.last_failure:
            logger.warning("MLflow call failed (%s)", failure)
        self.last_failure = failure


def _is_permanent(error: Exception) -> bool:
    if isinstance(error, MlflowException):
        status = error.get_http_status_code()
        return status < HTTPStatus.INTERNAL_SERVER_ERROR and status != HTTPStatus.TOO_MANY_REQUESTS
    # An ImportError is a missing client for the artifact store, and a KeyError a run whose creation was rejected.
    return isinstance(error, ImportError | KeyError | FileNotFoundError | PermissionError)


def _read_entries(received_entries: queue.Queue[Entry]) -> None:
    """Move entries from stdin to the queue at once, so that the parent never blocks on a full pipe."""
    try:
        with suppress(EOFError, pickle.UnpicklingError):  # A killed parent may leave its last entry incomplete.
            while True:
                received_entries.put(pickle.load(sys.stdin.buffer))
    finally:
        received_entries.shutdown()


@cache
def _create_gpu_monitor() -> GPUMonitor | None:
    with suppress(ImportError, RuntimeError):  # There is no NVIDIA driver.
        return GPUMonitor()
    return None


def _sample_system_metrics(run_key: str, step: int) -> LogMetrics:
    values = {
        "system/cpu_utilization_percentage": psutil.cpu_percent(),
        "system/system_memory_usage_megabytes": psutil.virtual_memory().used / 1e6,
    }
    if gpu_monitor := _create_gpu_monitor():
        gpu_monitor.collect_metrics()
        values |= {f"system/{name}": value for name, value in gpu_monitor.aggregate_metrics().items()}
        gpu_monitor.clear_metrics()
    return LogMetrics(run_key, values, step, time.time())


def _forward_entries(writer: MlflowWriter, buffer: EntryBuffer) -> None:
    """Write entries until stdin closes. While idle, log system metrics to the parent run."""
    received_entries: queue.Queue[Entry] = queue.Queue()
    Thread(target=_read_entries, args=(received_entries,), daemon=True).start()
    start_time = time.monotonic()
    next_attempt_time = start_time
    sampled_step = 0
    while True:
        try:
            buffer.pending_entries.append(received_entries.get(timeout=IDLE_TIMEOUT_S))
        except queue.ShutDown:
            return
        except queue.Empty:
            step = int((time.monotonic() - start_time) / SYSTEM_METRICS_INTERVAL_S) + 1
            if step > sampled_step and writer.open_run_keys and not buffer.pending_entries:
                sampled_step = step
                buffer.pending_entries.append(_sample_system_metrics(writer.open_run_keys[0], step))
        if time.monotonic() >= next_attempt_time:
            buffer.flush_entries()
            if buffer.pending_entries:
                next_attempt_time = time.monotonic() + RETRY_INTERVAL_S


def main(failure_report_path: str, artifact_uri: str | None = None) -> int:
    """Write every entry and return 0, or describe the lost entries in `failure_report_path` and return 1."""
    os.nice(NICENESS)
    writer = MlflowWriter(artifact_uri)
    buffer = EntryBuffer(writer)
    _forward_entries(writer, buffer)
    buffer.drain_entries()
    buffer.pending_entries.extend(EndRun(run_key, "KILLED") for run_key in reversed(writer.open_run_keys))
    buffer.drain_entries()
    if not buffer.dropped_count:
        return 0
    Path(failure_report_path).write_text(f"for {buffer.dropped_count} entries ({buffer.last_failure})")
    return 1


if __name__ == "__main__":
    # The parent waits for this process, and a normal exit would take half a second to unload MLflow.
    os._exit(main(*sys.argv[1:]))
