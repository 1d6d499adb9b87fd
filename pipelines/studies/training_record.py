"""A compact record, kept in `model.json`, of the clear frames that a model was trained on."""

from collections.abc import Iterable
from functools import cached_property

from pydantic import BaseModel

from plumeforge.pipelines.datasets.frames import Frame
from plumeforge.pipelines.grouping import group_items
from plumeforge.pipelines.studies.hold_out import get_capture_key

DIGEST_PREFIX_LENGTH = 10
MAX_PERIOD_GAP_S = 1800


class TrainingRecord(BaseModel):
    digests: str = ""
    """The first digits of every image's digest, separated by spaces."""
    periods: dict[str, list[tuple[float, float]]] = {}
    """By camera, the first and last Unix times of each run of frames. These also identify re-encoded copies."""

    @cached_property
    def digest_set(self) -> frozenset[str]:
        return frozenset(self.digests.split())

    def covers_time(self, camera: str | None, time_s: float | None) -> bool:
        """Return whether the model was trained on footage of `camera` at `time_s`."""
        return time_s is not None and any(start <= time_s <= end for start, end in self.periods.get(camera or "", []))

    def contains_image(self, frame: Frame) -> bool:
        """Return whether the model was trained on the image file of `frame`."""
        return frame.image_digest[:DIGEST_PREFIX_LENGTH] in self.digest_set


def _merge_periods(times_s: Iterable[float]) -> list[tuple[float, float]]:
    periods: list[tuple[float, float]] = []
    for time_s in sorted(times_s):
        is_continued = bool(periods) and time_s - periods[-1][1] <= MAX_PERIOD_GAP_S
        periods.append((periods.pop()[0] if is_continued else time_s, time_s))
    return periods


def create_training_record(frames: Iterable[Frame]) -> TrainingRecord:
    """Return the record of the clear ones among `frames`."""
    clear = [frame for frame in frames if frame.label == "clear"]
    return TrainingRecord(
        digests=" ".join(sorted({frame.image_digest[:DIGEST_PREFIX_LENGTH] for frame in clear})),
        periods={
            camera: _merge_periods(frame.time or 0 for frame in camera_frames if get_capture_key(frame))
            for camera, camera_frames in group_items(clear, lambda frame: frame.camera or "").items()
        },
    )
