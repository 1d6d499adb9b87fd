"""Stages on a real local Ray, started through the Python API."""

import errno
import os
import subprocess
import sys
import time

import psutil
import pytest
import ray

from plumeforge.cluster.cache.locks import is_stage_locked
from plumeforge.cluster.cache.stages import Stage
from plumeforge.cluster.execution.mapping import map_rows
from plumeforge.cluster.execution.runner import StageRunner
from plumeforge.cluster.execution.session import connect_to_cluster, open_ray_session
from plumeforge.cluster.settings import ComputeSettings
from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.tables import read_rows
from plumeforge.errors import InputError, ProcessingError
from tests.support import build_environment, wait_until

TWO_CPUS = ComputeSettings(cpus=2)
ERRORS = {
    "input": InputError("an invalid file"),
    "processing": ProcessingError("a crashed renderer"),
    "full disk": OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)),
}
CALLER_SCRIPT = """
import os, signal, sys
from plumeforge.cluster.cache.stages import Stage
from plumeforge.cluster.execution.mapping import map_rows
from plumeforge.cluster.execution.runner import StageRunner
from plumeforge.cluster.execution.session import open_ray_session
from plumeforge.cluster.storage import StoragePath
import ray.data

def write_rows(context):
    print("from the caller's process")
    map_rows(context, lambda: lambda index: [{"index": index}], 4, 2)

def get_process_state():
    return dict(os.environ), signal.getsignal(signal.SIGTERM), sys.stdout, sys.stderr

original_state = get_process_state()
with open_ray_session():
    StageRunner(StoragePath.parse(sys.argv[1])).run([Stage("rows", write_rows)])
assert get_process_state() == original_state
"""


def test_python_api_prints_nothing_and_restores_its_callers_state(tmp_path):
    command = [sys.executable, "-c", CALLER_SCRIPT, tmp_path]
    # With FORCE_COLOR, rich treats a pipe as a terminal, on which the command line would draw progress bars.
    # An empty HOME has no Ray token, as on a new machine.
    environment = build_environment(FORCE_COLOR=1, HOME=tmp_path)
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr) == (0, "from the caller's process\n", "")


@pytest.fixture(scope="module")
def ray_session():
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    with open_ray_session():
        yield


def fail_in_training(context, error_name):
    raise ERRORS[error_name]


def fail_in_row_generator(context, error_name):
    def generate_rows(index):
        raise ERRORS[error_name]

    map_rows(context, lambda: generate_rows, 1, 1)


@pytest.mark.parametrize(
    ("trains", "error_name", "expected_class"),
    [
        (False, "input", InputError),
        (False, "processing", ProcessingError),
        (False, "full disk", ProcessingError),
        (True, "input", InputError),
        (True, "full disk", ProcessingError),
    ],
)
def test_worker_error_reaches_the_driver_with_its_class(ray_session, tmp_path, trains, error_name, expected_class):
    function = fail_in_training if trains else fail_in_row_generator
    stage = Stage("failing", function, {"error_name": error_name}, trains=trains)
    with pytest.raises(expected_class) as error_info:
        StageRunner(StoragePath.parse(tmp_path), TWO_CPUS).run([stage])
    assert str(error_info.value) == str(ERRORS[error_name])


def write_visible_devices(context):
    map_rows(context, lambda: lambda index: [{"devices": os.environ.get("CUDA_VISIBLE_DEVICES")}], 1, 1)


def test_worker_that_asks_for_no_gpu_sees_none(ray_session, tmp_path):
    cache = StoragePath.parse(tmp_path)
    stage = Stage("devices", write_visible_devices)
    StageRunner(cache, TWO_CPUS).run([stage])
    assert list(read_rows(stage.get_output_path(cache))) == [{"devices": ""}]


def test_embedded_cluster_listens_only_on_loopback(ray_session):
    connect_to_cluster(TWO_CPUS, None)
    process_ids = {process.pid for process in psutil.Process().children(recursive=True)} | {os.getpid()}
    listeners = [item for item in psutil.net_connections() if item.status == "LISTEN" and item.pid in process_ids]
    addresses = {listener.laddr.ip.removeprefix("::ffff:") for listener in listeners}
    assert addresses and addresses <= {"127.0.0.1", "::1"}


def wait_for_peer(context, directory, name):
    """Finish only if the other stage's worker runs at the same time."""

    def generate_rows(index):
        (directory / name).write(b"")
        deadline = time.monotonic() + 60
        while len(directory.list_names()) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        return [{"names": directory.list_names()}]

    map_rows(context, lambda: generate_rows, 1, 1)


def create_peer_stage(directory, name):
    return Stage(name, wait_for_peer, {"name": name}, driver_only_arguments={"directory": StoragePath.parse(directory)})


def test_independent_stages_run_at_the_same_time(ray_session, tmp_path):
    cache = StoragePath.parse(tmp_path / "cache")
    stages = [create_peer_stage(tmp_path / "peers", name) for name in ("a", "b")]
    StageRunner(cache, TWO_CPUS).run(stages)
    assert [list(read_rows(stage.get_output_path(cache))) for stage in stages] == [[{"names": ["a", "b"]}]] * 2


def test_failure_of_one_stage_cancels_the_other(ray_session, tmp_path):
    cache = StoragePath.parse(tmp_path / "cache")
    waiting_stage = create_peer_stage(tmp_path / "peers", "a")
    failing_stage = Stage("failing", fail_in_row_generator, {"error_name": "input"})
    with pytest.raises(InputError):
        StageRunner(cache, TWO_CPUS).run([waiting_stage, failing_stage])
    wait_until(lambda: not is_stage_locked(waiting_stage.get_output_path(cache)))
    assert not waiting_stage.is_finished(cache)


def train_until_aborted(context):
    context.publish_metric_history([{"step": 1, "process_id": os.getpid()}])
    time.sleep(600)


def test_driver_receives_live_metrics_and_aborts_a_training_that_reports_nothing_more(ray_session, tmp_path):
    workers = []

    def interrupt_run(update):
        if update.metric_history:
            workers.append(psutil.Process(update.metric_history[0]["process_id"]))
            raise KeyboardInterrupt

    runner = StageRunner(StoragePath.parse(tmp_path), TWO_CPUS, on_stage_update=interrupt_run)
    with pytest.raises(KeyboardInterrupt):
        runner.run([Stage("endless", train_until_aborted, trains=True)])
    (worker,) = workers
    wait_until(lambda: not worker.is_running() and ray.available_resources().get("CPU") == 2, 30)


@pytest.mark.slow
def test_declared_gpu_that_torch_cannot_use_is_reported_in_one_line(tmp_path):
    script = """
import sys, ray
from plumeforge import ProcessingError
from plumeforge.cluster.cache.stages import Stage
from plumeforge.cluster.execution.ray_compat import restrict_to_loopback
from plumeforge.cluster.execution.runner import StageRunner
from plumeforge.cluster.storage import StoragePath

with restrict_to_loopback():
    ray.init("local", num_cpus=1, num_gpus=1, include_dashboard=False)
try:
    StageRunner(StoragePath.parse(sys.argv[1])).run([Stage("train", lambda context: None, trains=True)])
except ProcessingError as error:
    print("caught:", error)
"""
    command = [sys.executable, "-c", script, tmp_path]
    stdout = subprocess.check_output(command, env=build_environment(CUDA_VISIBLE_DEVICES="99"), text=True)
    assert "caught: Ray assigned a GPU that torch can't use" in stdout
