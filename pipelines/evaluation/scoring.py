"""The stage that runs a trained network over frames."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import batched, starmap
from operator import itemgetter

import numpy as np

from plumeforge.cluster.cache.stages import StageContext
from plumeforge.cluster.console import show_progress
from plumeforge.cluster.execution.mapping import map_rows
from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.tables import Row, read_rows
from plumeforge.pipelines.datasets.frames import Frame, read_stored_frames
from plumeforge.pipelines.evaluation.frame_metrics import FramePrediction
from plumeforge.pipelines.serving.inference import Predictor
from plumeforge.pipelines.serving.metadata import NETWORK_FILE, ModelMetadata
from plumeforge.pipelines.serving.streams import StreamFrame, group_streams, score_streams

MAX_IN_PROCESS_PIXELS = 5_000_000
"""The driver scores this many pixels faster than a Ray worker imports timm."""
SINGLE_FRAMES_PER_SHARD = 16


def load_trained_predictor(model: StoragePath) -> Predictor:
    """Load the network that a training stage wrote to `model`. It has no calibrated threshold."""
    return Predictor(model, ModelMetadata.read_file(model / NETWORK_FILE))


def _predict_streams(
    predictor: Predictor, frames: Sequence[Frame], streams: list[list[int]]
) -> Iterator[tuple[int, FramePrediction]]:
    """Yield the index and prediction of the `frames` that `streams` list, on the path that `watch` uses."""
    decoded = ((StreamFrame(i, frames[i].read_pixels(), frames[i].time) for i in stream) for stream in streams)
    for index, detections_N5, has_history, view_id, offset in score_streams(predictor, decoded):
        yield index, FramePrediction(frames[index], detections_N5, predictor.is_detector, has_history, view_id, offset)


def predict_frames(predictor: Predictor, frames: Sequence[Frame]) -> list[FramePrediction]:
    """Return the prediction of each of `frames`, with the history that their cameras and times allow."""
    predictions = {}
    with show_progress() as report_progress:
        for index, prediction in _predict_streams(predictor, frames, group_streams(frames)):
            predictions[index] = prediction
            report_progress("score", len(predictions), len(frames))
    return [predictions[index] for index in range(len(frames))]


def _group_shards(frames: list[Frame]) -> list[list[list[int]]]:
    """Return the streams of each shard: one stream, or several frames that stand alone."""
    streams = group_streams(frames)
    single_frames = [stream for stream in streams if len(stream) == 1]
    batches = batched(single_frames, SINGLE_FRAMES_PER_SHARD, strict=False)
    return [[stream] for stream in sorted(streams, key=len, reverse=True) if len(stream) > 1] + list(map(list, batches))


def create_score_row(frame_index: int, prediction: FramePrediction) -> Row:
    """Return the row that `read_predictions` turns back into `prediction`."""
    return {
        "frame_index": frame_index,
        "detections": prediction.detections.tolist(),
        "localised": prediction.localised,
        "has_history": prediction.has_history,
        "view_id": prediction.view_id,
        "offset": prediction.offset,
    }


def _score_shard(predictor: Predictor, frames: list[Frame], shards: list[list[list[int]]], index: int) -> Iterator[Row]:
    return starmap(create_score_row, _predict_streams(predictor, frames, shards[index]))


@contextmanager
def _use_one_torch_thread() -> Iterator[None]:
    """Small inputs gain little from more threads, which spin on each other when another process holds a core."""
    import torch

    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def score_frames(context: StageContext, model: StoragePath, frames: StoragePath) -> None:
    """Write one row of candidate detections for every frame. Each stream is scored whole by one worker."""
    stored_frames = list(read_stored_frames(frames))
    shards = _group_shards(stored_frames)

    def create_row_generator() -> Callable[[int], Iterator[Row]]:
        return partial(_score_shard, load_trained_predictor(model), stored_frames, shards)

    if sum(frame.width * frame.height for frame in stored_frames) >= MAX_IN_PROCESS_PIXELS:
        map_rows(context, create_row_generator, len(shards), 1, gpu_use="preferred")
        return
    with _use_one_torch_thread():
        map_rows(replace(context, scheduler=None), create_row_generator, len(shards), 1)


def read_predictions(scores: StoragePath, frames: StoragePath) -> list[FramePrediction]:
    """Pair the rows that a scoring stage wrote to `scores` with the `frames` that it scored, in the frames' order."""
    rows = sorted(read_rows(scores), key=itemgetter("frame_index"))
    predictions = []
    for frame, row in zip(read_stored_frames(frames), rows, strict=True):
        detections_N5 = np.reshape(row["detections"], (-1, 5))
        predictions.append(
            FramePrediction(
                frame, detections_N5, row["localised"], row["has_history"], row["view_id"], tuple(row["offset"])
            )
        )
    return predictions
