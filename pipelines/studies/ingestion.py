"""The user's datasets as stages, which copy them into the cache because workers can read nothing else."""

from collections.abc import Iterable
from dataclasses import astuple, replace

from plumeforge.cluster.cache.hashing import hash_value
from plumeforge.cluster.cache.stages import Stage, StageContext, define_stage, mark_driver_only
from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.tables import Blob, write_shard
from plumeforge.errors import InputError
from plumeforge.pipelines.datasets.frames import Frame

PIXELS_PER_SHARD = 200_000_000


def ingest_frames(context: StageContext, frames: list[Frame]) -> dict[str, int]:
    """Copy `frames` into shards, and return the numbers of images and of smoke images."""
    max_frame_pixels = max((frame.width * frame.height for frame in frames), default=1)
    shard_size = max(1, PIXELS_PER_SHARD // max_frame_pixels)
    for shard_index, start in enumerate(range(0, len(frames), shard_size)):
        shard = frames[start : start + shard_size]
        write_shard(context.output_path, shard_index, (frame.to_row() for frame in shard))
        context.report_progress(start + len(shard), len(frames))
    return {"images": len(frames), "smoke": sum(frame.label == "smoke" for frame in frames)}


def create_frames_stage(name: str, frames: list[Frame]) -> Stage:
    """Return the stage that ingests `frames`. Its key depends on their contents and labels, not their location."""
    empty_blob = Blob(StoragePath(""))
    frame_hashes = [hash_value(astuple(replace(frame, image=empty_blob, mask=None))) for frame in frames]
    create_stage = define_stage(f"read {name}", ingest_frames, external_input_hash=hash_value(frame_hashes))
    return create_stage(frames=mark_driver_only(frames))


def create_optional_frames_stage(name: str, frames: list[Frame]) -> list[Stage]:
    """Return the stage that ingests `frames`, or no stage if `frames` is empty."""
    return [create_frames_stage(name, frames)] if frames else []


def get_ingested_frames(stages: Iterable[Stage]) -> list[Frame]:
    """Return the frames of those `stages` that `create_frames_stage` created. Only the driver has them."""
    ingestion_stages = [stage for stage in stages if stage.function is ingest_frames]
    return [frame for stage in ingestion_stages for frame in stage.driver_only_arguments["frames"]]


def check_splits_disjoint(
    first: tuple[str, Iterable[Frame]], second: tuple[str, Iterable[Frame]], *, sites: bool
) -> None:
    """Raise InputError if two (name, frames) splits have an image in common or, with `sites`, a site or camera."""
    first_name, first_frames = first
    second_name, second_frames = second
    names_by_digest = {}
    first_sites = set()
    for frame in first_frames:
        names_by_digest[frame.image_digest] = frame.name
        first_sites |= {site for site in (frame.site, frame.camera) if site}
    for frame in second_frames:
        if frame.image_digest in names_by_digest:
            original_name = names_by_digest[frame.image_digest]
            raise InputError(f"{original_name} in {first_name} and {frame.name} in {second_name} are the same image")
        common_sites = first_sites & {frame.site, frame.camera}
        if sites and common_sites:
            raise InputError(
                f"site {min(common_sites)} is in both {first_name} and {second_name}; split them by camera site"
            )
