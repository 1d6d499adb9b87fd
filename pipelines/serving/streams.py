"""Scoring recorded frames as `watch` would have seen them: each view's frames in time order, with their history."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from typing import NamedTuple, Protocol

import numpy as np

from plumeforge.pipelines.serving.alarm_pipeline import AlarmPipeline, PipelineFrame
from plumeforge.pipelines.serving.inference import NetworkInput, Predictor
from plumeforge.pipelines.serving.nms import apply_nms
from plumeforge.pipelines.serving.views import Offset


class RecordedFrame(Protocol):
    @property
    def camera(self) -> str | None: ...
    @property
    def view(self) -> str | None: ...
    @property
    def sequence(self) -> str | None: ...
    @property
    def time(self) -> float | None: ...


class StreamFrame(NamedTuple):
    frame_index: int
    pixels_HW3: np.ndarray
    time_s: float | None
    is_only_history: bool = False


class ScoredFrame(NamedTuple):
    frame_index: int
    detections_N5: np.ndarray
    """x0, y0, x1, y1 and score after NMS, best first, whatever the threshold."""
    has_history: bool = False
    view_id: int | None = None
    """None for a frame that cannot alarm: a dark one, or one without a time."""
    offset: Offset = (0.0, 0.0)


def group_streams(frames: Sequence[RecordedFrame]) -> list[list[int]]:
    """Return the indices of each sequence of each view, in time order. A frame without a time stands alone."""
    streams = defaultdict(list)
    for index, frame in enumerate(frames):
        key = index if frame.time is None else (frame.camera, frame.view, frame.sequence)
        streams[key].append(index)
    return [sorted(indices, key=lambda index: frames[index].time or 0) for indices in streams.values()]


def _prepare_frames(
    predictor: Predictor, streams: Iterable[Iterable[StreamFrame]]
) -> Iterator[tuple[NetworkInput, ScoredFrame]]:
    """Yield the network's input for each frame that isn't only history, and its result without detections."""
    for stream in streams:
        pipeline = AlarmPipeline(predictor)
        for frame in stream:
            result = ScoredFrame(frame.frame_index, np.zeros((0, 5)))
            references_HW6 = None
            pipeline_frame = PipelineFrame("", None, frame.time_s or 0, frame.pixels_HW3)
            if frame.is_only_history:
                pipeline.add_history(pipeline_frame)
                continue
            if frame.time_s is not None:
                observation, references_HW6 = pipeline.exchange_history(pipeline_frame)
                view_id = observation.view.view_id if observation.view else None
                result = result._replace(
                    has_history=references_HW6 is not None, view_id=view_id, offset=observation.offset
                )
            yield NetworkInput(frame.pixels_HW3, references_HW6), result


def score_streams(predictor: Predictor, streams: Iterable[Iterable[StreamFrame]]) -> Iterator[ScoredFrame]:
    """Score the frames of `streams`, each of which is in time order. A batch may span frames and streams."""
    for batch in batched(_prepare_frames(predictor, streams), predictor.max_batch_size, strict=False):
        inputs, results = zip(*batch, strict=True)
        for result, candidates_N5 in zip(results, predictor.find_batch_candidates(inputs), strict=True):
            yield result._replace(detections_N5=apply_nms(candidates_N5))
