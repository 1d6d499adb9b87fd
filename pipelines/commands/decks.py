"""The `decks` command: write FDS input decks, and run them as Ray tasks."""

import logging
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from plumeforge.cluster.console import redirect_output
from plumeforge.cluster.execution.session import connect_to_cluster, open_ray_session
from plumeforge.cluster.settings import ComputeSettings
from plumeforge.cluster.storage import StoragePath
from plumeforge.errors import InputError, ProcessingError
from plumeforge.pipelines.outputs import OutputDirectory
from plumeforge.pipelines.recipes.simulation import DeckSettings
from plumeforge.pipelines.simulation.fds.decks import format_deck
from plumeforge.pipelines.simulation.fds.runner import FdsResult, find_stop_error, read_output_log, run_fds_case

logger = logging.getLogger(__name__)

FAILURE_LOG_NAME = "failure.log"


def _format_decks(settings: DeckSettings, seed: int) -> dict[str, str]:
    """Return the deck of every wind speed and repeat, by case name."""
    decks = {}
    for wind_index, wind_m_s in enumerate(settings.winds_m_s):
        for repeat in range(settings.repeats):
            name = f"wind{wind_m_s:g}_{repeat}".replace(".", "p")
            decks[name] = format_deck(settings, name, wind_m_s, np.random.default_rng([seed, wind_index, repeat]))
    return decks


def _write_deck_files(decks: dict[str, str], output_directory: Path) -> None:
    paths = {name: StoragePath.parse(output_directory / name / f"{name}.fds") for name in decks}
    for name, path in paths.items():
        if path.exists() and path.read() != decks[name].encode():
            raise InputError(f"{path}: a different deck exists; choose a new --out")
    for name, path in paths.items():
        path.write(decks[name].encode())


def _run_decks(decks: dict[str, str]) -> Iterator[tuple[str, FdsResult]]:
    """Run the decks as Ray tasks, and yield their names and results in order of completion."""
    import ray

    run_remotely = ray.remote(num_cpus=1)(run_fds_case)
    names_by_task = {run_remotely.remote(name, deck): name for name, deck in decks.items()}
    while names_by_task:
        [task], _ = ray.wait(list(names_by_task))
        try:
            result = ray.get(task)
        except ray.exceptions.RayError as error:
            result = FdsResult(log=str(error), error=f"the Ray task failed with {type(error).__name__}")
        yield names_by_task.pop(task), result


def _save_result(result: FdsResult, case_directory: Path) -> None:
    log_path = case_directory / FAILURE_LOG_NAME
    if result.error:
        StoragePath.parse(log_path).write(result.log.encode())
        return
    # The .smv file marks a case as run, so it is written last.
    for file_name in sorted(result.files, key=lambda name: name.endswith(".smv")):
        StoragePath.parse(case_directory / file_name).write(result.files[file_name])
    log_path.unlink(missing_ok=True)


def write_decks(settings: DeckSettings, seed: int, compute: ComputeSettings, out: str | Path) -> Path:
    """Write one directory per case under `out`. If `fds` is on the PATH, run the cases that have no output.

    Raise ProcessingError if any case failed, after saving the output of all the others.
    """
    output_directory = OutputDirectory(out, "decks").create_marker()
    decks = _format_decks(settings, seed)
    _write_deck_files(decks, output_directory)

    pending_decks = {}
    failures = []
    for name, deck in decks.items():
        case_directory = output_directory / name
        if not any(case_directory.glob("*.smv")):
            pending_decks[name] = deck
        elif error := find_stop_error(read_output_log(case_directory)):
            failures.append(f"{case_directory}: {error}. Delete this directory to run the case again")

    if pending_decks and not shutil.which("fds"):
        logger.info("`fds` is not on the PATH. In every case directory under %s, run: fds *.fds", output_directory)
    elif pending_decks:
        with redirect_output(output_directory / "plumeforge.log"), open_ray_session():
            connect_to_cluster(compute, None)
            for name, result in _run_decks(pending_decks):
                _save_result(result, output_directory / name)
                if result.error:
                    logger.warning("failed  %s", name)
                    failures.append(f"{output_directory / name}: {result.error}. See {FAILURE_LOG_NAME} there")
                else:
                    logger.info("done    %s", name)
    if failures:
        raise ProcessingError("\n".join([f"FDS failed on {len(failures)} of {len(decks)} cases:", *sorted(failures)]))
    logger.info("Use their smoke in a recipe with fds.cases=[%s]", output_directory)
    return output_directory
