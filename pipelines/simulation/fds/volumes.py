"""The stage that stores FDS cases as a table of volumes."""

from typing import TYPE_CHECKING

from plumeforge.cluster.cache.stages import StageContext
from plumeforge.cluster.tables import write_shard

if TYPE_CHECKING:  # This module imports torch, which planning a run must not load.
    from plumeforge.pipelines.simulation.fds.cases import FdsCase

MIN_PEAK_OPACITY = 0.05


def _select_frame_indices(frame_count: int, max_count: int) -> list[int]:
    """Return up to `max_count` evenly spaced indices that end at the last frame."""
    count = min(frame_count, max_count)
    return [frame_count - 1 - step * frame_count // count for step in reversed(range(count))]


def read_cases(context: StageContext, times: int, cases: list[FdsCase]) -> None:
    """Write up to `times` volumes per case, with the columns `sequence`, `step`, `parameters` and `volume`."""
    shard_count = 0
    for case_index, case in enumerate(cases):
        first_shard = shard_count
        for frame_index in _select_frame_indices(len(case.times_s), times):
            volume = case.read_volume(frame_index).fade_boundaries().crop_to_smoke()
            if volume.compute_opacity().max() > MIN_PEAK_OPACITY:
                row = {
                    "sequence": f"fds-{case_index}-{case.name}",
                    "step": frame_index,
                    "parameters": "{}",
                    "volume": volume.to_bytes(),
                }
                write_shard(context.output_path, shard_count, [row])
                shard_count += 1
        if shard_count == first_shard:
            raise case.create_no_smoke_error()
        context.report_progress(case_index + 1, len(cases))
