"""Complete studies through the command line, on real Ray, Blender and MLflow."""

import json
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
import torch

import plumeforge
from plumeforge.cluster.execution.runner import StageRunner
from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.tracking.runs import start_run
from plumeforge.pipelines.simulation.library import create_library_stage
from tests.support import (
    TINY,
    build_command,
    build_environment,
    find_free_port,
    is_port_open,
    list_mlflow_runs,
    run_command,
    wait_until,
)


def test_study_learns_and_reports_four_arms(study_run):
    results = json.loads((study_run.out / "results.json").read_text())
    assert list(results["arms"]) == ["real", "real+backgrounds", "generated", "mixed"]
    assert results["arms"]["mixed"]["test"]["AP50"] > 60
    for arm in results["arms"].values():
        test = arm["test"]
        assert test["Ra"] == pytest.approx(100 - (test["Rf"] + test["Rm"]) / 2, abs=1e-3)
        assert (test["tp"] + test["fn"], test["fp"] + test["tn"]) == (10, 10)
        assert (study_run.out / arm["model"] / "model.safetensors").is_file()
    assert results["differences"][0]["control"] == "real+backgrounds"
    assert "INFO" not in study_run.stderr and "Did synthetic smoke help?" in study_run.stderr


def test_synthetic_smoke_alone_trains_a_detector(study_run):
    arm = json.loads((study_run.out / "results.json").read_text())["arms"]["generated"]
    # A detector that misses the smoke's position has an AP and AUC near 0.
    assert arm["test"]["AP"] > 60
    assert arm["test"]["AUC"] > 80


def test_evaluate_reproduces_the_run_metrics(study_run, cameras):
    results = json.loads((study_run.out / "results.json").read_text())
    metrics = json.loads(run_command("evaluate", study_run.model, cameras.root / "test", "--json").stdout)
    expected = results["arms"][results["best"]]["test"]
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=0.01)
    assert metrics["alarms"]["fires"] == 2 and metrics["alarms"]["clear_hours"] == pytest.approx(8 / 60, abs=1e-3)


def list_stale_stages(study_run, user_directory, *overrides):
    lines = run_command(*study_run.arguments, *overrides, "--dry-run", cwd=user_directory).stdout.splitlines()
    return {line.split("  ", 2)[2] for line in lines if line.startswith("to run")}


def test_changed_setting_invalidates_only_dependent_stages(study_run, user_directory):
    assert not list_stale_stages(study_run, user_directory)
    stale_stages = list_stale_stages(study_run, user_directory, "synthesis.contrast=9")
    assert {"composited frames", "train generated, seed 0", "train mixed, seed 0"} <= stale_stages
    assert not [name for name in stale_stages if "real" in name or "plumes" in name or "fires" in name]


def test_mlflow_has_a_child_run_per_stage_and_arm(study_run):
    runs = list_mlflow_runs(study_run.out)
    (parent,) = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
    runs_by_name = {run.info.run_name: run for run in runs}
    assert {run.info.status for run in runs} == {"FINISHED"}
    assert parent.data.params["detector.steps"] == "120" and parent.inputs.dataset_inputs
    assert "system/cpu_utilization_percentage" in parent.data.metrics and "version.torch" in parent.data.tags
    assert "train/heat" in runs_by_name["train mixed, seed 0"].data.metrics
    assert "test/Ra" in runs_by_name["mixed"].data.metrics and "render plumes" in runs_by_name


def test_logged_model_registers_and_loads_in_a_fresh_process(study_run, cameras, tmp_path):
    image = sorted((cameras.root / "test").rglob("*.jpg"))[9]
    script = """
import sys, mlflow, pandas, plumeforge
(run,) = mlflow.search_runs(filter_string="run_name = 'mixed'", experiment_names=["plumeforge"], output_format="list")
mlflow.register_model(f"models:/{run.outputs.model_outputs[0].model_id}", "smoke")
model = mlflow.pyfunc.load_model("models:/smoke/1")
assert model.metadata.signature.inputs.input_names() == ["image", "image_bytes", "camera", "time"]
score = model.predict(pandas.DataFrame({"image": [sys.argv[1]]}))["score"][0]
assert score == plumeforge.load_model(sys.argv[2]).predict(sys.argv[1]).score
assert score == model.predict(pandas.DataFrame({"image_bytes": [open(sys.argv[1], "rb").read()]}))["score"][0]
"""
    environment = build_environment(MLFLOW_TRACKING_URI=f"sqlite:///{study_run.out}/mlflow.db")
    subprocess.run(
        [sys.executable, "-c", script, image, study_run.out / "arms/mixed/seed-0"],
        env=environment,
        cwd=tmp_path,
        check=True,
    )


@pytest.fixture
def page():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        yield browser.new_page(viewport={"width": 1400, "height": 900})
        browser.close()


def test_report_starts_with_the_conclusion_and_is_self_contained(study_run, page):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((study_run.out / "report.html").as_uri())
    assert page.locator("h1").inner_text().startswith("Did synthetic smoke help")
    assert "95% interval" in page.locator(".answer").inner_text()
    assert page.evaluate("document.images.length > 0 && [...document.images].every(image => image.naturalWidth)")
    assert len([url for url in requests if not url.startswith("data:")]) == 1


def test_ui_opens_on_the_arms_of_a_moved_run_and_another(study_run, page, tmp_path):
    moved = shutil.copytree(study_run.out, tmp_path / "moved")
    (tmp_path / "other").mkdir()
    with start_run(tmp_path / "other", "other") as other_run:
        other_run.create_child("another arm", "arm").log_metrics({"test": {"Ra": 12.75}})
    port = find_free_port()
    output_path = tmp_path / "output.txt"
    with output_path.open("w") as file:
        command = build_command("ui", moved, tmp_path / "other", "--port", port)
        server = psutil.Popen(command, env=build_environment(), stdout=file, stderr=file)
    try:
        wait_until(lambda: output_path.read_text() and is_port_open(port))
        (line,) = output_path.read_text().splitlines()
        page.goto(line.split()[-1])
        for text in ("mixed", "real+backgrounds", "another arm", "12.75"):
            page.get_by_text(text, exact=True).first.wait_for(timeout=60_000)
        page.screenshot(path=tmp_path / "ui.png")
        assert not page.get_by_text("Judges").count()  # A page for language models.
        (run,) = [run for run in list_mlflow_runs(moved) if run.info.run_name == "mixed"]
        assert run.info.artifact_uri.startswith(moved.as_uri())
        assert output_path.read_text().splitlines() == [line]
    finally:
        server.terminate()
    assert server.wait() == 0
    wait_until(lambda: not is_port_open(port))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_killed_run_stops_ray_and_resumes_without_real_smoke(study_run, cameras, tmp_path):
    arguments = ["run", "cameras", "--out", tmp_path, "--cache", cameras.cache, *study_run.overrides]
    arguments += ["data.train=null", "data.val=null", "data.test=null"]
    arguments += ["detector.steps=60", "compute.checkpoint_s=0.2", "compute.workers=2"]
    driver = psutil.Popen(build_command(*arguments), env=build_environment())
    (checkpoint,) = wait_until(
        lambda: list(cameras.cache.glob("ray-train/*/train-generated-seed-0/checkpoint/checkpoint.pt"))
    )
    (stage_directory,) = cameras.cache.glob(f"train_detector-{checkpoint.parents[2].name}")
    descendants = driver.children(recursive=True)
    sockets = [socket for process in descendants if process.is_running() for socket in process.net_connections()]
    driver.send_signal(signal.SIGKILL)
    addresses = {socket.laddr.ip.removeprefix("::ffff:") for socket in sockets if socket.status == "LISTEN"}
    assert addresses and addresses <= {"127.0.0.1", "::1"}
    wait_until(lambda: not any(map(is_alive, descendants)), 90)
    assert not (stage_directory / "manifest.json").exists() and not (tmp_path / "results.json").exists()
    assert "RUNNING" not in {run.info.status for run in list_mlflow_runs(tmp_path)}
    metric_history = torch.load(checkpoint)["metric_history"]

    run_command(*arguments)
    assert json.loads((stage_directory / "curves.json").read_text())["points"][: len(metric_history)] == metric_history
    metadata = json.loads((tmp_path / "model/model.json").read_text())
    assert metadata["arm"] == "generated" and set(metadata["camera_thresholds"]) == {"camera2", "camera3", "camera4"}


@pytest.mark.slow
@pytest.mark.parametrize("disk_size_kb", [300, 1500, 5000])
def test_full_disk_stops_the_run_and_the_same_command_resumes(study_run, tmp_path, disk_size_kb):
    if os.geteuid():
        pytest.skip("mounting a small disk needs root")
    # One thread, like the arms of study_run: two threads would sum in another order.
    arguments = "run", "cameras", "--out", tmp_path / "run", *study_run.overrides, "arms=[mixed]", "compute.cpus=1"
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={disk_size_kb}k", "none", tmp_path], check=True)
    try:
        stderr = run_command(*arguments, status=1).stderr
        assert "No space left" in stderr and "Traceback" not in stderr and not (tmp_path / "run/results.json").exists()
        subprocess.run(["mount", "-o", "remount,size=100m", tmp_path], check=True)
        run_command(*arguments)
        weights_file = "arms/mixed/seed-0/model.safetensors"
        assert (tmp_path / "run" / weights_file).read_bytes() == (study_run.out / weights_file).read_bytes()
        assert "RUNNING" not in {run.info.status for run in list_mlflow_runs(tmp_path / "run")}
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.slow
def test_generate_gives_the_same_files_on_one_worker_and_two(cameras, tmp_path, user_directory):
    arguments = ["generate", cameras.root / "backgrounds", "--count", 210, "--seed", 3, *TINY]
    contents_by_worker_count = {}
    for worker_count in (1, 2):
        out = tmp_path / str(worker_count)
        run_command(*arguments, "--out", out, f"compute.data_workers={worker_count}", cwd=user_directory)
        paths = [path for name in ("images", "labels", "masks") for path in (out / name).rglob("*.*")]
        contents_by_worker_count[worker_count] = {path.relative_to(out): path.read_bytes() for path in paths}
    assert len(contents_by_worker_count[1]) > 2 * 210
    assert contents_by_worker_count[1] == contents_by_worker_count[2]
    report = json.loads(run_command("inspect", out, "--json").stdout)
    assert (report["images"], report["smoke"], report["clear"], report["problems"]) == (210, 158, 52, [])
    assert (out / "contact-sheet.png").is_file()


@pytest.mark.slow
def test_plume_library_gives_the_same_frames_without_rendering(cameras, tmp_path):
    settings = [*TINY, "detector.history=false", "check.frames=0"]
    cache_arguments = ["--cache", cameras.cache]
    library = plumeforge.write_plume_library("cameras", tmp_path / "library", settings, cache=cameras.cache)
    arguments = ["generate", cameras.root / "backgrounds", "--count", 4, *cache_arguments, *settings]
    run_command(*arguments, "--out", tmp_path / "rendered")
    stderr = run_command(*arguments, "--out", tmp_path / "read", f"render.library={library}").stderr
    assert "render plumes" not in stderr
    rendered, read = (sorted((tmp_path / name / "images").iterdir()) for name in ("rendered", "read"))
    assert [path.read_bytes() for path in read] == [path.read_bytes() for path in rendered]

    next(library.glob("training/*.pack")).write_bytes(b"cut")
    stage = create_library_stage(str(library), "training", needs_clips=False)
    with pytest.raises(plumeforge.InputError, match="missing or damaged"):
        StageRunner(StoragePath.parse(tmp_path / "cache"), in_process=True).run([stage])
    with pytest.raises(plumeforge.InputError, match="has no growing fires"):
        create_library_stage(str(library), "training", needs_clips=True)


@pytest.mark.slow
def test_python_api_preserves_the_callers_stdout_and_environment(study_run, cameras, tmp_path):
    script = """
import logging, os, sys
import ray.data, ray.train, torch
from plumeforge import run

class PrintHandler(logging.Handler):
    def emit(self, record):
        print("stream:", record.getMessage(), flush=True)
        os.write(1, f"descriptor: {record.getMessage()}\\n".encode())

logging.getLogger("plumeforge").addHandler(PrintHandler())
logging.getLogger("plumeforge").setLevel(logging.INFO)
environment, stdout = dict(os.environ), sys.stdout
run("cameras", sys.argv[1], sys.argv[3:], cache=sys.argv[2])
assert sys.stdout is stdout
assert dict(os.environ) == environment, set(os.environ.items()) ^ set(environment.items())
"""
    # One new training stage, so that Ray starts.
    overrides = [*study_run.overrides, "arms=[real]", "detector.steps=2"]
    command = [sys.executable, "-c", script, tmp_path, cameras.cache, *overrides]
    completed = subprocess.run(command, env=build_environment(), capture_output=True, text=True)
    assert completed.returncode == 0, completed.stderr
    assert "stream: Report:" in completed.stdout
    assert "descriptor: Report:" in completed.stdout


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("detector.stepz=3", "did you mean detector.steps"),
        ("data.train=nowhere", "nowhere: no such file"),
        ("data.test=train", "are the same image"),
        ("detector.trunk=resnet18.no_such_tag", "can't be downloaded"),
        ("compute.workers=99", "can never be scheduled"),
    ],
)
def test_bad_input_stops_the_run_before_any_work(cameras, tmp_path, override, message):
    overrides = [*cameras.overrides, "detector.trunk=test_resnet", override]
    completed = run_command("run", "cameras", "--out", tmp_path, *overrides, status=2, HF_HUB_OFFLINE=1)
    assert message in completed.stderr and len(completed.stderr.splitlines()) == 1
    assert not list(tmp_path.glob("cache/*/manifest.json"))


def test_run_rejects_nonempty_output_directory(tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    assert "won't be overwritten" in run_command("demo", "--out", tmp_path, status=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]


def test_doctor_checks_blender_and_storage(tmp_path, user_directory):
    completed = run_command("doctor", "--cache", tmp_path, cwd=user_directory)
    assert "ok       Blender" in completed.stdout and "is writable" in completed.stdout and not list(tmp_path.iterdir())
    assert completed.stderr == ""
