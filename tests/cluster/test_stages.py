import errno
import os
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from plumeforge.cluster.cache.locks import acquire_stage_lock
from plumeforge.cluster.cache.maintenance import list_cache_entries, prune_cache
from plumeforge.cluster.cache.stages import (
    define_stage,
    get_outputs,
    mark_driver_only,
    sort_topologically,
)
from plumeforge.cluster.execution.mapping import map_rows
from plumeforge.cluster.execution.runner import StageRunner, count_independent_trainings
from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.tables import read_rows
from plumeforge.errors import InputError

ROW_COUNT = 10
ROWS_PER_SHARD = 3


def write_squares(context, calls):
    def generate_rows(index):
        calls.append(index)
        yield {"square": index**2, "blob": bytes([index])}

    map_rows(context, lambda: generate_rows, ROW_COUNT, ROWS_PER_SHARD)


def write_sum(context, constant, terms):
    total = constant + sum((term / "sum.json").read_json() for term in terms)
    (context.output_path / "sum.json").write_json(total)


def create_squares_stage(calls):
    return define_stage("squares", write_squares)(calls=mark_driver_only(calls))


def create_sum_stage(constant, *terms):
    return define_stage(f"add {constant}", write_sum)(constant=constant, terms=get_outputs(terms))


def test_output_placeholders_resolve_to_paths_of_input_stages(tmp_path):
    cache = StoragePath.parse(tmp_path)
    total = create_sum_stage(100, create_sum_stage(1), create_sum_stage(10, create_sum_stage(1)))
    assert [stage.name for stage in sort_topologically([total])] == ["add 1", "add 10", "add 100"]
    assert total.settings == {"constant": 100}
    StageRunner(cache, in_process=True).run([total])
    assert (total.get_output_path(cache) / "sum.json").read_json() == 112


def test_key_depends_on_settings_of_ancestors():
    first, same, different = (create_sum_stage(0, create_sum_stage(constant)) for constant in (1, 1, 2))
    assert first.key == same.key != different.key


def test_driver_only_arguments_are_left_out_of_key_and_pickle():
    stage = create_squares_stage(calls=[1])
    unpickled = pickle.loads(pickle.dumps(stage))
    assert stage.key == unpickled.key == create_squares_stage(calls=[2]).key
    assert unpickled.driver_only_arguments == {}


def test_rerun_after_full_disk_computes_only_missing_shards(tmp_path, monkeypatch):
    calls = []
    cache = StoragePath.parse(tmp_path)
    stage = create_squares_stage(calls)
    write_bytes = Path.write_bytes

    def write_until_disk_is_full(path, data):
        if 7 in calls:
            write_bytes(path, data[:1])
            raise OSError(errno.ENOSPC, "No space left on device")
        write_bytes(path, data)

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(Path, "write_bytes", write_until_disk_is_full)
        StageRunner(cache, in_process=True).run([stage])
    assert not stage.is_finished(cache)
    assert not list(tmp_path.rglob("*.partial"))

    calls.clear()
    StageRunner(cache, in_process=True).run([stage])
    assert calls == [6, 7, 8, 9]
    rows = [(row["square"], row["blob"].read()) for row in read_rows(stage.get_output_path(cache))]
    assert rows == [(index**2, bytes([index])) for index in range(ROW_COUNT)]


@pytest.mark.parametrize("lost_name", ["part-0000001.parquet", "part-0000001.parquet.pack"])
def test_rerun_recomputes_only_the_shard_whose_file_was_deleted(tmp_path, lost_name):
    calls = []
    cache = StoragePath.parse(tmp_path)
    stage = create_squares_stage(calls)
    StageRunner(cache, in_process=True).run([stage])
    (stage.get_output_path(cache) / lost_name).delete()
    assert not stage.is_finished(cache)

    calls.clear()
    StageRunner(cache, in_process=True).run([stage])
    assert calls == [3, 4, 5]
    blobs = [row["blob"].read() for row in read_rows(stage.get_output_path(cache))]
    assert blobs == [bytes([index]) for index in range(ROW_COUNT)]


def test_concurrent_runs_compute_common_stage_once(tmp_path):
    calls = []
    runner = StageRunner(StoragePath.parse(tmp_path), in_process=True)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(runner.run, [[create_squares_stage(calls)] for _ in range(4)]))
    assert calls == list(range(ROW_COUNT))


def test_prune_deletes_only_old_stages_and_refuses_while_one_runs(tmp_path):
    cache = StoragePath.parse(tmp_path)
    old_stage = create_sum_stage(1)
    new_stage = create_sum_stage(2)
    StageRunner(cache, in_process=True).run([old_stage, new_stage])
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/mine.txt").write_text("mine")
    ten_days_ago = time.time() - 10 * 86_400
    for path in [*Path(old_stage.get_output_path(cache).path).iterdir(), tmp_path / "notes/mine.txt"]:
        os.utime(path, (ten_days_ago, ten_days_ago))
    assert [round(entry["age_days"]) for entry in list_cache_entries(cache)] == [10, 0]

    with acquire_stage_lock(new_stage.get_output_path(cache)), pytest.raises(InputError, match="a run is computing"):
        prune_cache(cache, 7)
    assert [entry["name"] for entry in prune_cache(cache, 7)] == [old_stage.get_output_path(cache).name]
    assert (old_stage.is_finished(cache), new_stage.is_finished(cache)) == (False, True)
    assert (tmp_path / "notes/mine.txt").exists()
    with pytest.raises(InputError, match="holds no finished stage"):
        prune_cache(cache / "notes", 0)


def test_trainings_are_independent_unless_one_needs_the_other():
    def create_training_stage(constant, *terms):
        return define_stage("", write_sum, trains=True)(constant=constant, terms=get_outputs(terms))

    pretraining = create_training_stage(0)
    stages = [pretraining, *(create_training_stage(constant, create_sum_stage(9, pretraining)) for constant in (1, 2))]
    assert list(count_independent_trainings(stages).values()) == [1, 2, 2]
