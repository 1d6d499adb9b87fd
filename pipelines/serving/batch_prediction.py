"""Finding the candidates of many image files, in this process or on Ray actors."""

import math
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Sequence
from functools import partial
from itertools import starmap
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from plumeforge.pipelines.imaging.codecs import UnreadableImageError, decode_image
from plumeforge.pipelines.serving.history import MAX_AGE_S
from plumeforge.pipelines.serving.inference import Predictor
from plumeforge.pipelines.serving.metadata import METADATA_FILE
from plumeforge.pipelines.serving.predictor import load_model
from plumeforge.pipelines.serving.streams import RecordedFrame, StreamFrame, group_streams, score_streams

IMAGES_PER_CHUNK = 64

ImageResult = tuple[int, np.ndarray | str]
"""An image's index, and its (N, 5) candidates or the reason why it cannot be read."""


class _EncodedImage(NamedTuple):
    image_index: int
    time_s: float | None
    data: bytes


type _Task = list[tuple[list[_EncodedImage], int]]
"""Parts of streams, each with the number of its images that are only history."""


def _read_images(
    paths: Sequence[Path], origins: Sequence[RecordedFrame], indices: Iterable[int]
) -> Iterator[_EncodedImage]:
    for index in indices:
        try:
            data = paths[index].read_bytes()
        except OSError:
            data = b""  # The decoder then reports the file as unreadable.
        yield _EncodedImage(index, origins[index].time, data)


def _score_chunks(
    predictor: Predictor, chunks: Iterable[tuple[Iterable[_EncodedImage], int]]
) -> Generator[ImageResult]:
    """Score parts of streams, each with the number of its first images that are only history."""
    errors: list[ImageResult] = []

    def decode_chunk(images: Iterable[_EncodedImage], history_count: int) -> Iterator[StreamFrame]:
        for position, image in enumerate(images):
            try:
                yield StreamFrame(image.image_index, decode_image(image.data), image.time_s, position < history_count)
            except UnreadableImageError as error:
                if position >= history_count:
                    errors.append((image.image_index, str(error)))

    for frame in score_streams(predictor, starmap(decode_chunk, chunks)):
        yield from errors
        errors.clear()
        yield frame.frame_index, frame.detections_N5
    yield from errors


def _iterate_chunks(
    origins: Sequence[RecordedFrame], completed: Container[int], chunk_size: int, uses_history: bool
) -> Iterator[tuple[list[int], int]]:
    """Yield the unfinished parts of streams as image indices, each with the number that are only its history."""
    for stream in group_streams(origins):
        times_s = np.array([origins[index].time or 0 for index in stream])
        first_pending = next((position for position, index in enumerate(stream) if index not in completed), len(stream))
        for start in range(first_pending, len(stream), chunk_size):
            if any(index not in completed for index in stream[start : start + chunk_size]):
                first = int(np.searchsorted(times_s, times_s[start] - MAX_AGE_S)) if uses_history else start
                yield stream[first : start + chunk_size], start - first


def score_images(
    predictor: Predictor, paths: Sequence[Path], origins: Sequence[RecordedFrame], completed: Container[int]
) -> Generator[ImageResult]:
    """Yield the result of each of `paths` whose index isn't in `completed`. `origins` gives its view and time."""
    chunks = _iterate_chunks(origins, completed, len(paths), predictor.metadata.uses_history)
    return _score_chunks(predictor, ((_read_images(paths, origins, indices), count) for indices, count in chunks))


def _create_task_scorer(model_files: dict[str, bytes]) -> Callable[[_Task], list[ImageResult]]:
    with TemporaryDirectory(prefix="plumeforge-") as directory:
        for name, data in model_files.items():
            Path(directory, name).write_bytes(data)
        predictor = load_model(directory if METADATA_FILE in model_files else Path(directory, *model_files))
    return lambda task: list(_score_chunks(predictor, task))


def _iterate_tasks(
    paths: Sequence[Path], origins: Sequence[RecordedFrame], chunks: Iterable[tuple[list[int], int]]
) -> Iterator[_Task]:
    """Read `chunks`, and group short ones into tasks of about `IMAGES_PER_CHUNK` images."""
    task = []
    for indices, history_count in chunks:
        task.append((list(_read_images(paths, origins, indices)), history_count))
        if sum(len(images) for images, _ in task) >= IMAGES_PER_CHUNK:
            yield task
            task = []
    if task:
        yield task


def score_images_on_ray(
    predictor: Predictor, paths: Sequence[Path], origins: Sequence[RecordedFrame], completed: Container[int]
) -> Generator[ImageResult]:
    """Yield the same results as `score_images`. The driver sends every file, so workers need no shared disk."""
    # An edge install has neither Ray nor pyarrow.
    from plumeforge.cluster.execution.actors import map_on_actors
    from plumeforge.cluster.execution.session import connect_to_cluster, open_ray_session
    from plumeforge.cluster.settings import MAX_WORKER_COUNT, ComputeSettings

    model_files = {path.name: path.read_bytes() for path in predictor.list_files()}
    chunks = _iterate_chunks(origins, completed, IMAGES_PER_CHUNK, predictor.metadata.uses_history)
    with open_ray_session():
        connect_to_cluster(ComputeSettings(), None)
        for results in map_on_actors(
            partial(_create_task_scorer, model_files),
            _iterate_tasks(paths, origins, chunks),
            ComputeSettings(data_workers=min(math.ceil(len(paths) / IMAGES_PER_CHUNK), MAX_WORKER_COUNT)),
            "preferred" if predictor.metadata.runtime in ("torch", "ultralytics") else "none",
        ):
            yield from results
