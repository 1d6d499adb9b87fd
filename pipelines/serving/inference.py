"""Scoring frames with a model. It never sees a label or the time since ignition."""

import difflib
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import batched, groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from plumeforge.cluster.storage import StoragePath
from plumeforge.errors import InputError
from plumeforge.pipelines.imaging.codecs import UnreadableImageError, decode_image
from plumeforge.pipelines.imaging.resizing import resize_image
from plumeforge.pipelines.serving.history import CameraHistory
from plumeforge.pipelines.serving.metadata import ModelMetadata
from plumeforge.pipelines.serving.nms import apply_nms
from plumeforge.pipelines.serving.runtimes import Network, get_max_batch_size, load_network, to_input_batch
from plumeforge.pipelines.serving.tiling import Tile, iterate_tiles
from plumeforge.pipelines.serving.views import CameraState

logger = logging.getLogger(__name__)

MIN_CANDIDATE_SCORE = 0.02
MIN_MISSPELLING_SIMILARITY = 0.8
MIN_BOX_SIDE_PX = 1
MIN_SINGLE_FRAME_SIDE_PX = 28


class NetworkInput(NamedTuple):
    image: np.ndarray
    """(H, W, 3) uint8 RGB."""
    references_HW6: np.ndarray | None = None
    """The earlier frames that a `CameraHistory` returned, if any."""


@dataclass(frozen=True)
class Prediction:
    """A model's result for one frame."""

    smoke: bool
    score: float
    """The highest score in the frame, whether or not it exceeds the threshold."""
    boxes: list[list[float]] | None
    """x0, y0, x1, y1, score of each detection over the threshold. None for a classifier."""


def shift_scores(scores: np.ndarray, logit_offset: float | np.ndarray) -> np.ndarray:
    """Return `scores`, from 0 to 1, with `logit_offset` added to their logits."""
    weighted_scores = scores * np.exp(logit_offset)
    return weighted_scores / (weighted_scores + 1 - scores)


def compute_small_box_offsets(sides_N2: np.ndarray) -> np.ndarray:
    """Return the logit offsets, 0 or less, of boxes that were found without history. Sides are in input pixels.

    A detector with history learns very small plumes, but in a single frame a roof or a rock looks the same.
    """
    return np.log((sides_N2.prod(axis=1) / MIN_SINGLE_FRAME_SIDE_PX**2).clip(1e-6, 1))


class Predictor:
    """A network with its tiling, NMS and thresholds. `network` replaces the one saved in `directory`."""

    def __init__(self, directory: StoragePath, metadata: ModelMetadata, network: Network | None = None):
        self.directory = directory
        self.metadata = metadata
        self.is_detector = metadata.task == "detection"
        self.network = network or load_network(directory, metadata)
        self.max_batch_size = 1 if network else get_max_batch_size(metadata)
        self._camera_states: defaultdict[str | None, CameraState] = defaultdict(CameraState)
        self._histories: defaultdict[str | None, CameraHistory] = defaultdict(partial(CameraHistory, metadata.input_px))

    def get_threshold(self, camera: str | None = None) -> float:
        """Return the threshold of `camera`, or the general one if it has none."""
        return self.metadata.camera_thresholds.get(camera or "", self.metadata.threshold)

    def check_camera_name(self, camera: str) -> None:
        """Raise InputError if `camera` resembles a name with its own threshold, and warn if it is another unknown."""
        known_names = self.metadata.camera_thresholds
        if not known_names or camera in known_names:
            return
        names_by_folded = {name.casefold(): name for name in known_names}
        matches = difflib.get_close_matches(camera.casefold(), names_by_folded, 1, MIN_MISSPELLING_SIMILARITY)
        if matches:
            closest_name = names_by_folded[matches[0]]
            raise InputError(f"the model has no threshold for camera {camera!r}; did you mean {closest_name!r}?")
        logger.warning("The model has no threshold for camera %r, so its general threshold applies", camera)

    def _iterate_tiles(self, image: np.ndarray, references_HW6: np.ndarray | None) -> Iterator[Tile]:
        """Yield a detector's views of `image`. One with history has one view: the whole frame, resized."""
        width, height = self.metadata.input_px
        if not self.metadata.uses_history:
            yield from iterate_tiles(image, (width, height))
            return
        if references_HW6 is None:
            references_HW6 = np.zeros((height, width, 6), np.uint8)
        pixels_HW9 = np.concatenate([resize_image(image, width, height), references_HW6], axis=2)
        yield Tile(pixels_HW9, np.zeros(2), np.array([width / image.shape[1], height / len(image)]))

    def prepare_inputs(self, image: np.ndarray, references_HW6: np.ndarray | None = None) -> list[np.ndarray]:
        """Return the network's inputs for `image`: one per tile, or a classifier's resized frame."""
        if self.is_detector:
            return [to_input_batch(tile.pixels) for tile in self._iterate_tiles(image, references_HW6)]
        return [to_input_batch(resize_image(image, *self.metadata.input_px))]

    def list_files(self) -> list[Path]:
        """Return the files that hold the model."""
        return sorted(Path(self.directory.path).glob("model.*"))

    def _run_on_tiles(self, inputs: Sequence[NetworkInput]) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each tile's input index, and its candidates in the frame's pixels. Batches may span frames."""
        tiles = ((index, tile) for index, item in enumerate(inputs) for tile in self._iterate_tiles(*item))
        for batch in batched(tiles, self.max_batch_size, strict=False):
            candidates_BN5 = self.network(to_input_batch(*(tile.pixels for _, tile in batch)))
            for (index, tile), candidates_N5 in zip(batch, candidates_BN5, strict=True):
                scores = candidates_N5[:, 4].astype(float)
                # The best candidate always stays, so that a clear frame has a score to calibrate on.
                candidates_N5 = candidates_N5[scores >= min(MIN_CANDIDATE_SCORE, scores.max())].astype(float)
                candidates_N5[:, :4] = tile.map_boxes_to_frame(candidates_N5[:, :4])
                yield index, candidates_N5

    def _finish_candidates(self, candidates_N5: np.ndarray, item: NetworkInput) -> np.ndarray:
        """Shift the scores of a frame that lacks its history, and clip the boxes to the frame."""
        height, width = item.image.shape[:2]
        if item.references_HW6 is None and self.metadata.uses_history:
            input_sides_N2 = (candidates_N5[:, 2:4] - candidates_N5[:, :2]) * self.metadata.input_px / (width, height)
            logit_offsets_N = self.metadata.single_frame_offset + compute_small_box_offsets(input_sides_N2)
            candidates_N5[:, 4] = shift_scores(candidates_N5[:, 4], logit_offsets_N)
        candidates_N5[:, :4] = candidates_N5[:, :4].clip(0, (width, height, width, height))
        sides_N2 = candidates_N5[:, 2:4] - candidates_N5[:, :2]
        return candidates_N5[(sides_N2 >= MIN_BOX_SIDE_PX).all(axis=1)]

    def _classify_images(self, images: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        for batch in batched(images, self.max_batch_size, strict=False):
            scores_B = self.network(to_input_batch(*(resize_image(image, *self.metadata.input_px) for image in batch)))
            for image, score in zip(batch, scores_B.tolist(), strict=True):
                yield np.array([[0, 0, image.shape[1], len(image), score]])

    def find_batch_candidates(self, inputs: Sequence[NetworkInput]) -> list[np.ndarray]:
        """Return what `find_raw_candidates` would for each of `inputs`, in batches of up to `max_batch_size`."""
        if not self.is_detector:
            return list(self._classify_images(item.image for item in inputs))
        return [
            self._finish_candidates(np.concatenate([candidates_N5 for _, candidates_N5 in tiles]), inputs[index])
            for index, tiles in groupby(self._run_on_tiles(inputs), key=itemgetter(0))
        ]

    def find_raw_candidates(self, image: np.ndarray, references_HW6: np.ndarray | None = None) -> np.ndarray:
        """Return the candidates of all tiles of the (H, W, 3) RGB `image`, before NMS and in no particular order.

        The (N, 5) rows are x0, y0, x1, y1 in the image's pixels, and a score. A classifier returns one row, whose box
        is the whole image.
        """
        return self.find_batch_candidates([NetworkInput(image, references_HW6)])[0]

    def find_candidates(self, image: np.ndarray) -> np.ndarray:
        """Return the (N, 5) candidates of `image` after NMS, by descending score, whatever the threshold."""
        return apply_nms(self.find_raw_candidates(image))

    def apply_threshold(self, candidates_N5: np.ndarray, camera: str | None = None) -> Prediction:
        """Keep the candidates whose score exceeds the threshold of `camera`."""
        scores = candidates_N5[:, 4]
        detections = candidates_N5[scores > self.get_threshold(camera)]
        boxes = [[*np.round(detection[:4], 2).tolist(), float(detection[4])] for detection in detections]
        return Prediction(bool(boxes), float(scores.max(initial=0)), boxes if self.is_detector else None)

    def predict(
        self, image: np.ndarray | str | Path, camera: str | None = None, time: float | datetime | None = None
    ) -> Prediction:
        """Detect smoke in `image`, a file's path or an (H, W, 3) uint8 RGB array, with the threshold of `camera`.

        With `time`, in Unix seconds or as a datetime, a model with history compares the image with the earlier ones
        of the same camera and view that this method was given.
        """
        if not isinstance(image, np.ndarray):
            try:
                image = decode_image(Path(image).read_bytes())
            except (OSError, UnreadableImageError) as error:
                raise InputError(f"{image}: {error}") from error
        references_HW6 = None
        if time is not None and self.metadata.uses_history:
            time_s = time.timestamp() if isinstance(time, datetime) else float(time)
            observation = self._camera_states[camera].observe_frame(image, time_s)
            references_HW6 = self._histories[camera].exchange_frame(observation, image, time_s)
        return self.apply_threshold(apply_nms(self.find_raw_candidates(image, references_HW6)), camera)
