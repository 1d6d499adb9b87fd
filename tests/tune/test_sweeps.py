import json
import signal
import tarfile
from types import SimpleNamespace

import psutil
import pytest
import yaml
from pydantic import TypeAdapter

from plumeforge import InputError, sweep
from plumeforge.cluster.storage import StoragePath
from plumeforge.pipelines.recipes.loading import load_recipe
from plumeforge.tune.records import TrialRecord, TrialStore
from plumeforge.tune.search import create_asha_scheduler
from plumeforge.tune.searcher import create_optuna_search
from plumeforge.tune.spaces import SWEEP_DIRECTORY, SweepSettings, load_sweep
from tests.support import ROOT, TINY_STUDY, build_command, build_environment, list_mlflow_runs, run_command, wait_until


def write_sweep(directory, space, **settings):
    path = directory / "sweep.yaml"
    path.write_text(yaml.safe_dump({"recipe": "cameras", "space": space, **settings}))
    return path


def read_trial_statuses(output_directory):
    path = output_directory / "trials.json"
    if not path.exists():
        return []
    (records,) = json.loads(path.read_text())["sweeps"].values()
    return [record["status"] for record in records]


def list_trial_runs(output_directory):
    """Return the MLflow runs of the trials under the newest parent run."""
    runs = list_mlflow_runs(output_directory)
    parent_id = next(run.info.run_id for run in runs if run.data.tags["plumeforge.kind"] == "run")
    child_runs = [run for run in runs if run.data.tags.get("mlflow.parentRunId") == parent_id]
    return [run for run in child_runs if run.data.tags["plumeforge.kind"] == "trial"]


def test_interrupted_sweep_resumes_survives_a_failed_trial_and_tests_only_the_best(
    study_run, cameras, tmp_path, user_directory
):
    learning_rates = [0.004, 1e30, 0.002, 2.0, 3.0, 4.0]
    sweep_path = write_sweep(tmp_path, {"detector.learning_rate": learning_rates}, search="grid")
    output_directory = tmp_path / "out"
    overrides = [*study_run.overrides, "detector.steps=100"]
    arguments = ["sweep", sweep_path, "--out", output_directory, "--cache", cameras.cache, *overrides]
    earlier_scoring_stages = set(cameras.cache.glob("score_frames-*"))

    driver = psutil.Popen(build_command(*arguments), env=build_environment(), cwd=user_directory)
    wait_until(lambda: "finished" in read_trial_statuses(output_directory))
    driver.send_signal(signal.SIGINT)
    assert driver.wait() == 130
    assert not (output_directory / "best.yaml").exists()
    assert "RUNNING" not in {run.info.status for run in list_mlflow_runs(output_directory)}
    run_command(*arguments, cwd=user_directory)

    results = json.loads((output_directory / "results.json").read_text())
    best_number = results["best_trial"]
    statuses = [record["status"] for record in results["trials"]]
    assert len(statuses) == len(learning_rates)
    assert statuses[:2] == ["finished", "failed"]
    assert "stopped" in statuses
    assert "detector.learning_rate: expected" in results["trials"][1]["error"]
    assert not any("test" in record for record in results["trials"])
    # Each finished trial scores the two calibration sets, and only the best scores the test split.
    new_scoring_stages = set(cameras.cache.glob("score_frames-*")) - earlier_scoring_stages
    assert len(new_scoring_stages) == 2 * statuses.count("finished") + 1
    assert load_recipe(output_directory / "best.yaml").detector.learning_rate == learning_rates[best_number]
    assert "Ra" in results["arms"]["mixed"]["test"]
    assert (output_directory / "model/model.json").is_file()

    report = (output_directory / "report.html").read_text()
    for expected_text in (f"Trial {best_number} ", "<td>1e+30</td>", "detector.learning_rate: expected"):
        assert expected_text in report

    trial_runs = list_trial_runs(output_directory)
    assert sorted(float(run.data.params["detector.learning_rate"]) for run in trial_runs) == sorted(learning_rates)
    assert sum("val/Ra" in run.data.metrics for run in trial_runs) == statuses.count("finished")
    (best_run,) = [run for run in trial_runs if run.info.run_name == f"trial {best_number}"]
    assert {"train/heat", "train/val_AUC"} <= set(best_run.data.metrics)
    assert len(list(output_directory.glob(f"mlartifacts/{best_run.info.run_id}/artifacts/samples-*.jpg"))) == 4
    assert len(results["trials"][best_number]["rungs"]) == 3
    assert "detector.learning_rate" in (output_directory / "plumeforge.log").read_text().partition("Trial name")[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    "compute_overrides",
    [["compute.cpus=1"], ["compute.cpus=8", "concurrency=4"], ["compute.cpus=2", "compute.workers=2"]],
)
def test_sweep_finishes_and_logs_every_trial_at_any_concurrency(cameras, tmp_path, compute_overrides):
    space = {"synthesis.contrast": [8, 9], "detector.learning_rate": [0.001, 0.002]}
    sweep_path = write_sweep(tmp_path, space, search="grid", asha=False)
    overrides = [*cameras.overrides, *TINY_STUDY, "detector.steps=8", *compute_overrides]
    run_command("sweep", sweep_path, "--out", tmp_path / "out", *overrides)
    trial_runs = list_trial_runs(tmp_path / "out")
    assert len(trial_runs) == 4
    assert all({"val/Ra", "train/heat", "objective"} <= set(run.data.metrics) for run in trial_runs)
    assert len(list(tmp_path.glob("out/cache/synthesise_frames-*"))) == 2


@pytest.mark.slow
def test_delay_is_minimised_and_the_winner_trains_at_full_length(cameras, tmp_path):
    space = {"detector.learning_rate": [1e-9, 0.004]}
    sweep_path = write_sweep(tmp_path, space, search="grid", objective="delay", trial_only={"detector.batch": 6})
    overrides = [*cameras.overrides, *(item for item in TINY_STUDY if not item.startswith("detector.batch"))]
    run_command("sweep", sweep_path, "--out", tmp_path / "out", *overrides)
    results = json.loads((tmp_path / "out/results.json").read_text())
    untrained_delay, trained_delay = (record["objective"] for record in results["trials"])
    assert trained_delay < untrained_delay
    assert results["best_trial"] == 1
    assert json.loads((tmp_path / "out/model/model.json").read_text())["recipe"]["detector"]["batch"] == 16


@pytest.mark.parametrize("key", ["adaptation.coral_peak", "compute.checkpoint_s", "threshold.false_alarm_percent"])
def test_key_that_cannot_change_the_objective_is_rejected(cameras, tmp_path, key):
    with pytest.raises(InputError, match=f"{key} can't change"):
        sweep(write_sweep(tmp_path, {key: [1, 2]}), tmp_path / "out", [*cameras.overrides, *TINY_STUDY])
    assert not (tmp_path / "out").exists()


def propose_values(settings, records, count=1):
    search = create_optuna_search(settings, 0, records)
    return [settings.from_tune_config(search.suggest(str(number))) for number in range(count)]


@pytest.mark.parametrize("name", sorted(path.stem for path in SWEEP_DIRECTORY.glob("*.yaml")))
def test_shipped_sweep_proposes_distinct_reproducible_trials(name):
    settings, _ = load_sweep(name, [])
    records = []
    for number in range(settings.trial_count):
        (values,) = propose_values(settings, records)
        records.append(TrialRecord(number=number, values=values, status="finished", objective=float(number % 3)))
    assert len({json.dumps(record["values"]) for record in records}) == settings.trial_count >= 8
    assert propose_values(settings, records[:5]) == [records[5]["values"]]


def test_grid_is_enumerated_once_with_the_last_key_varying_fastest():
    settings = SweepSettings(recipe="cameras", search="grid", trials=9, space={"a": [1, 2], "b": [[3], [4]]})
    expected = [{"a": 1, "b": [3]}, {"a": 1, "b": [4]}, {"a": 2, "b": [3]}, {"a": 2, "b": [4]}]
    assert propose_values(settings, [], settings.trial_count) == expected
    records = [
        TrialRecord(number=0, values=expected[0], status="running"),
        TrialRecord(number=1, values=expected[1], status="finished", objective=1.0),
    ]
    assert propose_values(settings, records, 3) == [expected[0], *expected[2:]]


def test_stopped_trials_steer_optuna_away_from_their_values():
    settings = SweepSettings(recipe="cameras", space={"a": {"low": 0, "high": 1}})
    records = [TrialRecord(number=0, values={"a": 0.9}, status="finished", objective=60.0)]
    for number in range(1, 8):  # Their partial scores are higher, but on another scale.
        records.append(TrialRecord(number=number, values={"a": number / 14}, status="stopped", objective=80.0))
    assert min(values["a"] for values in propose_values(settings, records, 5)) > 0.6


def test_resumed_scheduler_stops_a_trial_that_is_worse_than_the_earlier_ones():
    def decide_on_new_trial(records):
        scheduler = create_asha_scheduler(records)
        trial = SimpleNamespace(trial_id="new")
        scheduler.on_trial_add(None, trial)
        return scheduler.on_trial_result(None, trial, {"rung": 2, "objective": 70})

    assert decide_on_new_trial([]) == "CONTINUE"
    assert decide_on_new_trial([TrialRecord(number=0, values={}, status="finished", rungs=[60, 90, 95])]) == "STOP"


def test_trial_only_values_apply_to_trials_and_an_override_to_both():
    _, fixed_values = load_sweep("smoke", ["synthesis.count=50"])
    assert int(fixed_values.trials["detector"]["steps"]) == 200
    assert "detector" not in fixed_values.winner
    assert int(fixed_values.trials["synthesis"]["count"]) == int(fixed_values.winner["synthesis"]["count"]) == 50


def test_grid_over_the_trial_limit_is_rejected(tmp_path):
    space = {f"key{index}": list(range(10)) for index in range(12)}
    with pytest.raises(InputError, match="the limit is 10000"):
        load_sweep(write_sweep(tmp_path, space, search="grid"), [])


def test_format_1_trials_match_the_record_type_and_survive_another_sweep(tmp_path):
    with tarfile.open(ROOT / "tests/fixtures/format1.tar.xz") as archive:
        archive.extractall(tmp_path, [member for member in archive if member.name.endswith("trials.json")])
    path = StoragePath.parse(tmp_path / "sweep/trials.json")
    ((sweep_key, expected_records),) = path.read_json()["sweeps"].items()
    TrialStore(path, "another sweep").save_record(TrialRecord(number=0, values={}, status="running"))
    records = TrialStore(path, sweep_key).records
    assert TypeAdapter(list[TrialRecord]).validate_python(records) == expected_records
