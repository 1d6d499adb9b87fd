"""Decoded images that a training worker keeps on its device, since decoding costs many times as much as cropping."""

import math
from collections.abc import Callable, Hashable, Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from plumeforge.cluster.settings import ComputeSettings
from plumeforge.cluster.tables import Blob
from plumeforge.cluster.training.batches import upload_array
from plumeforge.cluster.training.loop import get_local_device
from plumeforge.pipelines.datasets.frames import Frame
from plumeforge.pipelines.imaging.codecs import decode_own_jpeg
from plumeforge.pipelines.imaging.patches import locate_patch
from plumeforge.pipelines.imaging.resizing import resize_image
from plumeforge.pipelines.training.device_crops import Layer, LayeredImage

DEFAULT_CPU_CAPACITY_GB = 1
DEFAULT_GPU_MEMORY_FRACTION = 1 / 8


def _get_background_key(frame: Frame) -> Hashable:
    """Return a value that is equal for synthetic frames whose pixels are equal outside their patches."""
    return frame.background_digest, frame.width, frame.quality


def _read_reduced_pixels(frame: Frame, shrink: int) -> np.ndarray:
    """Decode `frame`, and reduce it by `shrink` even if its format's decoder can't."""
    pixels = frame.read_pixels(shrink)
    width = math.ceil(frame.width / shrink)
    return pixels if pixels.shape[1] == width else resize_image(pixels, width, math.ceil(frame.height / shrink))


class PixelCache:
    """Keeps the first `capacity_gb` of decoded images. Examples are drawn at random, so eviction would gain nothing.

    One of `synthetic_frames` is kept as a patch if another shows its background unchanged.
    """

    def __init__(self, capacity_gb: float, device: torch.device, synthetic_frames: Iterable[Frame] = ()):
        self.device = device
        self._free_bytes = capacity_gb * 1e9
        self._pixels_by_key: dict[tuple[Blob, int], Tensor] = {}
        self._backgrounds_by_key = {
            _get_background_key(frame): frame.image
            for frame in synthetic_frames
            if frame.patch and not frame.patch.length
        }

    @classmethod
    def from_settings(cls, compute: ComputeSettings, synthetic_frames: Iterable[Frame] = ()) -> PixelCache:
        """Create a cache of `compute.pixel_cache_gb`, or of the default size, on this worker's device."""
        device = get_local_device()
        capacity_gb = compute.pixel_cache_gb
        if capacity_gb is None and device.type == "cuda":
            memory_gb = torch.cuda.get_device_properties(device).total_memory / 1e9
            capacity_gb = DEFAULT_GPU_MEMORY_FRACTION * memory_gb * min(compute.gpus_per_worker or 1, 1)
        return cls(DEFAULT_CPU_CAPACITY_GB if capacity_gb is None else capacity_gb, device, synthetic_frames)

    def read_own_jpeg(self, image: Blob, shrink: int = 1) -> Tensor:
        """Return the (H, W, 3) uint8 pixels that `encode_jpeg` stored, up to `shrink` times smaller."""
        return self._get_or_decode((image, shrink), lambda: decode_own_jpeg(image.read(), shrink))

    def read_frame(self, frame: Frame, shrink: int = 1) -> LayeredImage:
        """Return the layers of `frame`, of which the first is the whole frame, reduced by `shrink`: 1, 2, 4 or 8."""
        if frame.seed is None:
            return [Layer(self._get_or_decode((frame.image, shrink), partial(_read_reduced_pixels, frame, shrink)))]
        background = self._backgrounds_by_key.get(_get_background_key(frame))
        if not (background and frame.patch):
            return [Layer(self.read_own_jpeg(frame.image, shrink))]
        pixels = self.read_own_jpeg(background, shrink)
        if not frame.patch.length:
            return [Layer(pixels)]
        interior, position = locate_patch(frame.patch_box, (frame.width, frame.height), shrink)
        return [Layer(pixels), Layer(self.read_own_jpeg(frame.patch, shrink)[interior], *position)]

    def _get_or_decode(self, key: tuple[Blob, int], decode_pixels: Callable[[], np.ndarray]) -> Tensor:
        pixels = self._pixels_by_key.get(key)
        if pixels is None:
            pixels = upload_array(decode_pixels(), self.device)
            if pixels.nbytes <= self._free_bytes:
                self._free_bytes -= pixels.nbytes
                self._pixels_by_key[key] = pixels
        return pixels
