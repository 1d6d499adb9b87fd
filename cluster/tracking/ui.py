"""Serving MLflow's UI on the databases of one or more runs."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from plumeforge.cluster.tracking.database import (
    DATABASE_FILE,
    EXPERIMENT_ID,
    get_sqlite_uri,
    list_metric_names,
    merge_database,
    relocate_artifacts,
    set_experiment_tag,
)
from plumeforge.cluster.tracking.entries import RUN_KIND_TAG
from plumeforge.errors import InputError, ProcessingError

HOST = "127.0.0.1"
LOG_FILE = "mlflow-server.log"
VIEW_NAME = "results"
SCORED_SETS = ("test", "val")
HEADLINE_METRICS = ("Ra", "Rf", "Rm", "AP", "CD", "ED", "MD")


def _create_results_view(directory: Path, port: int) -> str:
    """Store a view of the trials and arms with their main metrics in the database, and return its URL."""
    # MLflow 3.19's root page is for language models.
    url = f"http://{HOST}:{port}/#/experiments/{EXPERIMENT_ID}/runs?workflowType=machine_learning"
    available_names = list_metric_names(directory)
    names = ["objective", *(f"{set_name}/{metric}" for set_name in SCORED_SETS for metric in HEADLINE_METRICS)]
    columns = [f"metrics.`{name}`" for name in names if name in available_names]
    if not columns:
        return url
    view = {
        "searchFilter": f"tags.`{RUN_KIND_TAG}` != 'stage' AND tags.`{RUN_KIND_TAG}` != 'run'",
        "selectedColumns": columns,
        "orderByKey": columns[0],
        "orderByAsc": False,
    }
    set_experiment_tag(directory, f"mlflow.sharedViewState.{VIEW_NAME}", json.dumps(view))
    return f"{url}&viewStateShareKey={VIEW_NAME}"


def _run_server(directory: Path, port: int, log_path: Path) -> None:
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        raise InputError(f"--port {port}: {error.strerror}") from error
    print(f"MLflow's UI will be at {_create_results_view(directory, port)}", flush=True)
    options = ["--backend-store-uri", get_sqlite_uri(directory), "--host", HOST, "--port", str(port), "--workers", "1"]
    with log_path.open("w") as log_file:
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", "mlflow", "server", *options],
            env=os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
            cwd=directory,
            stdout=log_file,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
    signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        server.wait()
    except KeyboardInterrupt:
        return
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGTERM)
        server.wait()
    last_lines = log_path.read_text(errors="replace").strip().splitlines()[-1:]
    raise ProcessingError(f"MLflow's server exited with status {server.returncode}: {''.join(last_lines)}")


def serve_ui(run_directories: Sequence[str | Path], port: int) -> None:
    """Print the UI's URL, and serve it on loopback until Ctrl-C. Only for the command line.

    Several runs are merged into a temporary database, so changes made in the UI are then not kept.
    """
    directories = list(dict.fromkeys(Path(directory).resolve() for directory in run_directories))
    for directory in directories:
        if not (directory / DATABASE_FILE).is_file():
            raise InputError(
                f"{directory}: contains no {DATABASE_FILE}; a run that had MLFLOW_TRACKING_URI set is on that server"
            )
        relocate_artifacts(directory)
    with TemporaryDirectory(prefix="plumeforge-") as temporary_directory:
        served_directory = directories[0]
        if len(directories) > 1:
            served_directory = Path(temporary_directory)
            shutil.copyfile(directories[0] / DATABASE_FILE, served_directory / DATABASE_FILE)
            for directory in directories[1:]:
                merge_database(directory, served_directory)
        _run_server(served_directory, port, Path(temporary_directory, LOG_FILE))
