"""Real `ray job submit`, to real nodes on loopback."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import closing, suppress

import pytest
import torch
from pyarrow import fs

import plumeforge
from tests.cluster.flaky_proxy import start_flaky_proxy
from tests.cluster.ray_cluster import LoopbackCluster, kill_process_tree
from tests.support import (
    TINY,
    TINY_STUDY,
    build_environment,
    find_free_port,
    is_port_open,
    list_mlflow_runs,
    run_command,
    wait_until,
)

SHORT_STUDY = [*TINY_STUDY, "arms=[mixed]", "detector.steps=4"]
S3_CREDENTIALS = {"AWS_ACCESS_KEY_ID": "ann", "AWS_SECRET_ACCESS_KEY": "hunter2", "AWS_REGION": "us-east-1"}


@pytest.fixture
def cluster(tmp_path):
    with closing(LoopbackCluster(tmp_path)) as cluster:
        yield cluster


def wait_for_success(job):
    stdout, _ = job.communicate()
    assert job.returncode == 0, stdout


def list_train_workers(node):
    return [child for child in node.children(recursive=True) if "RayTrainWorker" in " ".join(child.cmdline())]


def read_images(dataset_directory):
    return {path.name: path.read_bytes() for path in (dataset_directory / "images").iterdir()}


def test_results_of_a_submitted_run_outlive_its_working_directory(cluster, cameras, tmp_path):
    cluster.start_head()
    overrides = [*cameras.overrides, *SHORT_STUDY, "detector.precision=auto"]
    wait_for_success(cluster.submit_job("run", "cameras", "--out", "runs/tiny", *overrides))
    output_directory = tmp_path / "plumeforge/runs/tiny"
    assert "Ra" in json.loads((output_directory / "results.json").read_text())["arms"]["mixed"]["test"]
    statuses = {run.info.run_name: run.info.status for run in list_mlflow_runs(output_directory)}
    assert statuses["cameras"] == statuses["mixed"] == "FINISHED"
    assert [(run["name"], run["status"]) for run in cluster.list_train_runs()] == [("train-mixed-seed-0", "FINISHED")]
    # The cluster's worker resolved `auto` as this machine does, so the keys are equal.
    stage_lines = plumeforge.run("cameras", output_directory, overrides, dry_run=True)["stages"]
    assert {line.split()[0] for line in stage_lines} == {"cached"}


@pytest.mark.slow
def test_run_finishes_on_an_autoscaling_cluster_that_starts_with_no_worker(cluster, cameras, tmp_path):
    cluster.start_autoscaling_head({"CPU": 1, "object_store_memory": 200_000_000}, max_worker_count=2)
    job = cluster.submit_job("run", "cameras", "--out", tmp_path / "run", *cameras.overrides, *SHORT_STUDY)
    wait_for_success(job)
    assert (tmp_path / "run/model/model.json").is_file()


@pytest.mark.slow
@pytest.mark.parametrize("worker_count", ["null", "2"])
def test_losing_a_training_node_continues_on_the_other_or_gives_up_in_time(cluster, cameras, tmp_path, worker_count):
    cluster.start_head(cpu_count=0)
    nodes = [cluster.start_worker_node() for _ in range(2)]
    overrides = [*TINY_STUDY, "arms=[real]", "detector.steps=480", "compute.checkpoint_s=1", "compute.wait_s=5"]
    arguments = ["run", "cameras", "--out", tmp_path / "run", *cameras.overrides, *overrides]
    job = cluster.submit_job(*arguments, f"compute.workers={worker_count}")
    wait_until(lambda: list(tmp_path.glob("run/cache/ray-train/*/*/checkpoint/checkpoint.pt")))
    kill_process_tree(next(node for node in nodes if list_train_workers(node)))
    stdout, _ = job.communicate()
    if worker_count == "null":
        assert job.returncode == 0, stdout
        assert "restarts from its last checkpoint" in stdout
    else:
        assert "no nodes could run 2 x (1 CPUs, 0 GPUs) within compute.wait_s=5" in stdout
        assert job.returncode != 0


@pytest.mark.slow
def test_losing_a_node_during_rendering_changes_no_image(cluster, cameras, tmp_path):
    arguments = ["generate", cameras.root / "backgrounds", "--count", 60, *TINY, "render.views=30", "render.samples=16"]
    run_command(*arguments, "--out", tmp_path / "reference")
    cluster.start_head()
    node = cluster.start_worker_node()
    job = cluster.submit_job(*arguments, "--out", tmp_path / "interrupted")
    wait_until(lambda: len(list(tmp_path.glob("interrupted/cache/render_plumes-*/*.parquet"))) >= 3)
    assert any("plumeforge.pipelines.blender.child" in child.cmdline() for child in node.children(recursive=True))
    kill_process_tree(node)
    wait_for_success(job)
    expected_images = read_images(tmp_path / "reference")
    assert len(expected_images) == 60
    assert read_images(tmp_path / "interrupted") == expected_images


@pytest.mark.slow
def test_losing_a_training_worker_resumes_from_the_last_checkpoint(cluster, cameras, tmp_path):
    def read_checkpoint_step():
        for path in tmp_path.glob("run/cache/ray-train/*/*/checkpoint/checkpoint.pt"):
            with suppress(FileNotFoundError):
                return torch.load(path)["metric_history"][-1]["step"]
        return 0

    cluster.start_head()
    node = cluster.start_worker_node()
    overrides = ["arms=[real]", "detector.steps=240", "compute.workers=2", "compute.checkpoint_s=1"]
    job = cluster.submit_job("run", "cameras", "--out", tmp_path / "run", *cameras.overrides, *TINY_STUDY, *overrides)
    wait_until(lambda: read_checkpoint_step() >= 100)
    (worker,) = list_train_workers(node)
    worker.kill()

    observed_steps = [read_checkpoint_step()]
    while job.poll() is None:
        time.sleep(0.2)
        observed_steps.append(read_checkpoint_step() or observed_steps[-1])
    stdout, _ = job.communicate()
    assert job.returncode == 0 and "restarts from its last checkpoint" in stdout, stdout
    assert observed_steps == sorted(observed_steps)
    (history_path,) = tmp_path.glob("run/cache/train_detector-*/curves.json")
    assert json.loads(history_path.read_text())["points"][-1]["step"] == 240


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="a mount namespace needs root")
def test_cache_that_one_node_cannot_see_is_rejected(cluster, cameras, tmp_path):
    hidden_directory = tmp_path / "hidden"
    hidden_directory.mkdir()
    cluster.start_head()
    mount_script = f'mount -t tmpfs none {hidden_directory} && exec "$@"'
    cluster.start_worker_node(["unshare", "--mount", "sh", "-c", mount_script, "-"])
    job = cluster.submit_job("generate", cameras.root / "backgrounds", "--count", 5, "--out", hidden_directory / "out")
    stdout, _ = job.communicate()
    assert "not visible on node" in stdout
    assert job.returncode != 0


@pytest.fixture
def s3_port(cluster, tmp_path):
    """The port of a SeaweedFS S3 server on loopback."""
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS")
    services = ("master", "volume", "filer", "s3")
    ports = {f"{service}.{name}": find_free_port() for service in services for name in ("port", "port.grpc")}
    flags = ["-s3", "-ip=127.0.0.1", "-master.telemetry=false", "-master.volumeSizeLimitMB=64", f"-dir={tmp_path}"]
    flags += [f"-{name}={port}" for name, port in ports.items()]
    cluster.environment |= S3_CREDENTIALS
    cluster.start_process(["weed", "server", *flags], cwd=tmp_path, stderr=subprocess.DEVNULL)
    wait_until(lambda: is_port_open(ports["s3.port"]))
    return ports["s3.port"]


@pytest.fixture
def s3(s3_port):
    """A client of the server, which has the bucket `smoke`."""
    s3 = fs.S3FileSystem(
        access_key=S3_CREDENTIALS["AWS_ACCESS_KEY_ID"],
        secret_key=S3_CREDENTIALS["AWS_SECRET_ACCESS_KEY"],
        region=S3_CREDENTIALS["AWS_REGION"],
        endpoint_override=f"http://127.0.0.1:{s3_port}",
        allow_bucket_creation=True,
    )
    s3.create_dir("smoke")
    return s3


def test_small_objects_survive_failing_s3_requests(s3, s3_port):
    script = """
from plumeforge.cluster.cache.mirroring import mirror_remote_inputs
from plumeforge.cluster.storage import StoragePath

table = StoragePath.parse("s3://smoke/table")
for index in range(20):
    (table / f"{index:02d}.json").write_json(index)
with mirror_remote_inputs({"tables": [table]}) as arguments:
    (copy,) = arguments["tables"]
    assert not copy.is_remote and [(copy / name).read_json() for name in copy.list_names()] == list(range(20))
table.delete_tree()
assert not table.list_names()
"""
    with start_flaky_proxy(s3_port, delay_s=0, failure_probability=0.15) as proxy:
        environment = build_environment(AWS_ENDPOINT_URL=proxy.url, **S3_CREDENTIALS)
        subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    assert proxy.failure_count > 3


@pytest.mark.slow
def test_run_caches_its_stages_on_slow_and_failing_s3_and_stores_no_secret(s3, s3_port, cameras, tmp_path):
    output_directory = tmp_path / "run"
    arguments = ["run", "cameras", "--out", output_directory, "--cache", "s3://smoke/cache"]
    with start_flaky_proxy(s3_port, delay_s=0.02, failure_probability=0.05) as proxy:
        run_command(*arguments, *cameras.overrides, *SHORT_STUDY, AWS_ENDPOINT_URL=proxy.url, **S3_CREDENTIALS)
    assert proxy.failure_count > 10

    object_names = [entry.base_name for entry in s3.get_file_info(fs.FileSelector("smoke/cache", recursive=True))]
    assert object_names.count("manifest.json") > 10
    assert not (output_directory / "cache").exists()
    assert (output_directory / "model/model.json").is_file()
    assert not [path for path in output_directory.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
