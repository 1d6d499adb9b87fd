"""The stages that prepare the classifier's source and target sets: tiles, and a frozen backbone's tokens of them."""

import io
from collections.abc import Iterator
from functools import partial
from itertools import product

import cv2
import numpy as np

from plumeforge.cluster.cache.stages import StageContext
from plumeforge.cluster.execution.mapping import map_rows
from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.tables import Row
from plumeforge.pipelines.datasets.frames import Frame, create_frame_row, read_stored_frames
from plumeforge.pipelines.imaging.codecs import encode_jpeg
from plumeforge.pipelines.imaging.resizing import resize_image, resize_to_max_side
from plumeforge.pipelines.serving.weights import load_weights
from plumeforge.pipelines.training.crops import FLIP_PROBABILITY, jitter_image, sample_square_crop

TILE_PX = 256
REFERENCE_FRAME_PX = 640  # Larger frames are reduced to this longer side before a tile is cut.
HORIZON_REGION = ((0, 0.35), (1, 0.7))  # Top left and bottom right, as fractions of the frame.
COLOR_JITTER_STRENGTH = 0.7
TILES_PER_SHARD = 100
EMBEDDINGS_PER_SHARD = 30


def strip_labels(frames: list[Frame]) -> list[Frame]:
    """Return `frames` without labels, named and sorted by digest so that neither name nor order reveals the class."""
    sorted_frames = sorted(frames, key=lambda frame: frame.digest)
    return [Frame(frame.digest, frame.image, frame.width, frame.height, digest=frame.digest) for frame in sorted_frames]


def _augment_image(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if rng.random() < FLIP_PROBABILITY:
        image = cv2.flip(image, 1)
    return jitter_image(image, COLOR_JITTER_STRENGTH, rng)


def _generate_tile_row(
    frames: list[Frame], is_smoke: bool, zoom: tuple[float, float], seed: int, index: int
) -> Iterator[Row]:
    rng = np.random.default_rng([seed, is_smoke, index])
    frame = frames[index % len(frames)]
    frame_size = np.array([frame.width, frame.height])
    focus_box = np.array(frame.boxes[0]) if frame.boxes else np.tile(frame_size * rng.uniform(*HORIZON_REGION), 2)
    scale = rng.uniform(*zoom) * min(1, REFERENCE_FRAME_PX / frame_size.max())
    scale = max(scale, TILE_PX / frame_size.min())
    tile = sample_square_crop(frame.read_pixels(), TILE_PX, scale, focus_box, rng)
    tile = _augment_image(tile, rng)
    yield create_frame_row(f"{index:06d}.jpg", encode_jpeg(tile), tile, label="smoke" if is_smoke else "clear")


def cut_tiles(
    context: StageContext, count: int, smoke: bool, zoom: tuple[float, float], seed: int, frames: StoragePath
) -> None:
    """Write `count` augmented tiles: of the plumes in `frames` if `smoke`, else of the other frames' horizons."""
    matching_frames = [frame for frame in read_stored_frames(frames) if (frame.label == "smoke") == smoke]
    map_rows(context, lambda: partial(_generate_tile_row, matching_frames, smoke, zoom, seed), count, TILES_PER_SHARD)


def _generate_window_rows(frames: list[Frame], index: int) -> Iterator[Row]:
    frame = frames[index]
    image = resize_to_max_side(frame.read_pixels(), REFERENCE_FRAME_PX)
    tops, lefts = (range(side % TILE_PX // 2, side - TILE_PX + 1, TILE_PX) or [0] for side in image.shape[:2])
    for top, left in product(tops, lefts):
        tile = image[top : top + TILE_PX, left : left + TILE_PX]
        yield create_frame_row(f"{frame.name}/{top}-{left}.jpg", encode_jpeg(tile), tile, sequence=frame.sequence)


def cut_windows(context: StageContext, frames: StoragePath) -> None:
    """Write the tiles of a centred grid over each of the clear `frames`, without overlap or augmentation."""
    stored_frames = list(read_stored_frames(frames))
    map_rows(context, lambda: partial(_generate_window_rows, stored_frames), len(stored_frames), TILES_PER_SHARD)


def _generate_augmented_row(frames: list[Frame], seed: int, index: int) -> Iterator[Row]:
    frame = frames[index % len(frames)]
    if index < len(frames):
        yield frame.to_row()
    else:
        image = _augment_image(frame.read_pixels(), np.random.default_rng([seed, index]))
        yield create_frame_row(f"{index:06d}.jpg", encode_jpeg(image), image, label=frame.label)


def augment_tiles(context: StageContext, count: int, seed: int, frames: StoragePath) -> None:
    """Write all `frames`, then flipped and colour-jittered copies of them until there are `count`."""
    originals = list(read_stored_frames(frames))
    row_count = max(count, len(originals))
    map_rows(context, lambda: partial(_generate_augmented_row, originals, seed), row_count, TILES_PER_SHARD)


class _TokenRowGenerator:
    def __init__(self, frames: list[Frame], backbone: str, size_px: int, exact: bool, weights: list[StoragePath]):
        # The workers that only cut tiles run without torch.
        from plumeforge.cluster.training.loop import get_local_device
        from plumeforge.cluster.training.step import has_fast_bfloat16
        from plumeforge.models.adaptation.classifier import Classifier

        self.frames = frames
        self.size_px = size_px
        self.device = get_local_device()
        classifier = Classifier(backbone, frozen=True, weights=load_weights(weights))
        self.token_extractor = classifier.stem.eval().to(self.device)
        self.mixed_precision = not exact and has_fast_bfloat16(self.device)

    def __call__(self, index: int) -> Iterator[Row]:
        import torch

        pixels = resize_image(self.frames[index].read_pixels(), self.size_px, self.size_px)
        images = torch.tensor(pixels, device=self.device).permute(2, 0, 1)[None] / 255
        with torch.no_grad(), torch.autocast(self.device.type, torch.bfloat16, enabled=self.mixed_precision):
            tokens_NC = self.token_extractor(images)[0]
        buffer = io.BytesIO()
        np.save(buffer, tokens_NC.half().cpu().numpy())
        yield {"tokens": buffer.getvalue()}


def embed_tiles(
    context: StageContext, trunk: str, size_px: int, exact: bool, frames: StoragePath, weights: list[StoragePath]
) -> None:
    """Write the float16 tokens that the backbone `trunk` gives each of `frames`, resized to `size_px`.

    `exact` disables bfloat16, for frames whose scores must match those of `predict`.
    """
    tiles = list(read_stored_frames(frames))
    create_row_generator = partial(_TokenRowGenerator, tiles, trunk, size_px, exact, weights)
    map_rows(context, create_row_generator, len(tiles), EMBEDDINGS_PER_SHARD, gpu_use="preferred")
