import resource
import subprocess
import sys

import mlflow
import pytest

from plumeforge.cluster.tracking.database import get_sqlite_uri
from plumeforge.cluster.tracking.runs import start_run
from tests.support import build_environment, find_free_port, list_mlflow_runs

EMPTY_RUN_SCRIPT = """
import pathlib, sys
from plumeforge.cluster.tracking.runs import start_run
with start_run(pathlib.Path(sys.argv[1]), "a run"):
    pass
"""


def test_interrupted_database_creation_leaves_no_file_and_the_next_run_succeeds(tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))

    command = [sys.executable, "-c", EMPTY_RUN_SCRIPT, tmp_path]
    options = {"env": build_environment(), "stderr": subprocess.STDOUT}
    assert b"MLflow logging failed" in subprocess.check_output(command, preexec_fn=limit_file_size, **options)
    assert not (tmp_path / "mlflow.db").exists()
    assert subprocess.check_output(command, **options) == b""
    assert [run.info.status for run in list_mlflow_runs(tmp_path)] == ["FINISHED"]


def test_server_outage_logs_a_warning_without_the_password(tmp_path, monkeypatch, capfd, caplog):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://ann:hunter2@127.0.0.1:{find_free_port()}")
    with start_run(tmp_path, "outage") as run:
        run.log_metrics({"loss": 1.0})
    output = caplog.text + "".join(capfd.readouterr())
    assert "MLflow logging failed for 3 entries (CreateRun: MlflowException" in output
    assert "hunter2" not in output


def test_exception_marks_every_run_failed_and_a_rejected_entry_loses_no_other(tmp_path):
    with pytest.raises(ZeroDivisionError), start_run(tmp_path, "parent") as parent_run:
        parent_run.log_metrics({"../invalid": 0})
        for number in range(4):
            parent_run.create_child(str(number), "trial").log_metrics({"val": {"Ra": number}})
        raise ZeroDivisionError
    runs = list_mlflow_runs(tmp_path)
    assert {run.info.status for run in runs} == {"FAILED"}
    trial_runs = [run for run in runs if run.data.tags["plumeforge.kind"] == "trial"]
    assert {run.info.run_name: run.data.metrics["val/Ra"] for run in trial_runs} == {"0": 0, "1": 1, "2": 2, "3": 3}


def test_shared_store_with_a_deleted_experiment_and_another_users_run(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", get_sqlite_uri(tmp_path))
    monkeypatch.chdir(tmp_path)
    client = mlflow.MlflowClient(get_sqlite_uri(tmp_path))
    client.delete_experiment(client.create_experiment("plumeforge"))
    experiment_id = client.create_experiment("plumeforge-2")
    other_tags = {"plumeforge.out": str(tmp_path), "plumeforge.host": "elsewhere", "mlflow.user": "bob"}
    client.create_run(experiment_id, tags=other_tags, run_name="bob's")

    with start_run(tmp_path, "mine") as run:
        run.log_params({"compare": {"a+b (new)": 1}, "seed": 2})
    runs = {run.info.run_name: run for run in client.search_runs([experiment_id])}
    assert {name: run.info.status for name, run in runs.items()} == {"mine": "FINISHED", "bob's": "RUNNING"}
    assert runs["mine"].data.params == {"compare.a_b _new_": "1", "seed": "2"}
