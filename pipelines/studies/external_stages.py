"""Stages that copy pretrained weights and FDS output into the cache."""

from pathlib import Path

from plumeforge.cluster.cache.hashing import hash_file, hash_value
from plumeforge.cluster.cache.stages import Stage, define_stage, mark_driver_only
from plumeforge.pipelines.recipes.simulation import FdsSettings
from plumeforge.pipelines.simulation.fds.volumes import read_cases
from plumeforge.pipelines.training.pretrained import is_pretrained, resolve_weights_path, store_weights


def create_fds_stages(settings: FdsSettings) -> list[Stage]:
    """Return the stage that reads the volumes of `settings.cases`, or no stage if there are no cases."""
    if not settings.cases:
        return []
    # Imports torch, which `generate` doesn't otherwise need on the driver.
    from plumeforge.pipelines.simulation.fds.cases import FdsCase, find_cases

    cases = [FdsCase(smv) for path in settings.cases for smv in find_cases(path)]
    files = [file for case in cases for file in (case.smv, *(block.file for block in case.blocks))]
    files_hash = hash_value([hash_file(file) for file in files])
    create_stage = define_stage("read FDS cases", read_cases, external_input_hash=files_hash)
    return [create_stage(times=settings.times, cases=mark_driver_only(cases))]


def create_weights_stages(name: str | None) -> list[Stage]:
    """Return the stage that stores the pretrained weights `name`, or no stage if `name` has none."""
    if not name or not is_pretrained(name):
        return []
    path = resolve_weights_path(name)
    create_stage = define_stage(f"weights {Path(name).name}", store_weights, external_input_hash=hash_file(path))
    return [create_stage(path=mark_driver_only(path))]
