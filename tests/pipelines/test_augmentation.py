"""The cache of decoded frames, and the compositing, cropping and colour jitter on the device."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.tables import Blob
from plumeforge.cluster.training.batches import sample_examples
from plumeforge.cluster.training.loop import get_local_device
from plumeforge.models.color_jitter import GAINS, sample_color_jitter
from plumeforge.models.detectors.base import DetectionBatch
from plumeforge.pipelines.datasets.frames import Frame, compute_bounding_box
from plumeforge.pipelines.imaging.codecs import decode_image, decode_own_jpeg, encode_jpeg
from plumeforge.pipelines.imaging.patches import encode_patch
from plumeforge.pipelines.imaging.resizing import resize_image
from plumeforge.pipelines.recipes.training import DetectorSettings
from plumeforge.pipelines.training.crops import jitter_image
from plumeforge.pipelines.training.detection_crops import create_crop_sampler
from plumeforge.pipelines.training.device_crops import CropPlan, Layer, assemble_crops, composite_window
from plumeforge.pipelines.training.history_crops import plan_history_crop
from plumeforge.pipelines.training.pixel_cache import PixelCache
from tests.support import create_landscape


@pytest.fixture
def device():
    return get_local_device()


def store_blob(path, data):
    path.write_bytes(data)
    return Blob(StoragePath.parse(path), 0, len(data))


@pytest.mark.parametrize("seed", range(4))
def test_device_jitter_equals_host_jitter_and_keeps_a_missing_reference_black(seed):
    image = create_landscape(seed)
    jitter_F6 = np.tile(sample_color_jitter(2, np.random.default_rng(seed)), (2, 1))
    jitter_F6[1, GAINS] = 0
    images = torch.from_numpy(np.dstack([image, 0 * image])).permute(2, 0, 1)[None] / 255
    augmented = DetectionBatch(images, torch.zeros(1, 1, 4), torch.from_numpy(jitter_F6)[None]).augment_images()
    frame, reference = (255 * augmented[0].permute(1, 2, 0)).split(3, dim=2)
    expected = jitter_image(image, 2, np.random.default_rng(seed))
    assert np.abs(frame.numpy() - expected).mean() < 0.01 < np.abs(frame.numpy() - image).mean()
    assert not reference.any()


def test_jitter_of_strength_0_changes_nothing():
    assert np.array_equal(jitter_image(create_landscape(), 0, np.random.default_rng(0)), create_landscape())


@pytest.mark.parametrize("shrink", [1, 2, 3, 4])
def test_pixel_cache_keeps_what_fits_and_decodes_the_rest_again(tmp_path, device, shrink):
    blobs = [store_blob(tmp_path / f"{site}.jpg", encode_jpeg(create_landscape(site))) for site in range(3)]
    expected_images = [decode_image(blob.read(), shrink) for blob in blobs]
    cache = PixelCache(2.5 * expected_images[0].nbytes / 1e9, device)
    images = [cache.read_own_jpeg(blob, shrink) for blob in blobs]
    assert np.array_equal(torch.stack(images).cpu(), expected_images)
    is_cached = [cache.read_own_jpeg(blob, shrink) is image for blob, image in zip(blobs, images, strict=True)]
    assert is_cached == [True, True, False]


def plan_crop(images, window, is_flipped=False):
    return CropPlan(images, window, is_flipped, np.zeros((1, 4)), np.ones((len(images), 6)))


def create_synthetic_frame(path, background, image, quality=90):
    patch, box = encode_patch(background, image, quality)
    height, width, _ = image.shape
    frame = Frame(path.name, store_blob(path, encode_jpeg(image, quality)), width, height, seed=0, quality=quality)
    return replace(frame, background_digest="a", patch=store_blob(path.with_suffix(".patch"), patch), patch_box=box)


@pytest.mark.parametrize("reduction", [1, 2, 4, 8])
def test_patch_composited_on_the_device_equals_the_whole_jpeg(tmp_path, device, reduction):
    rng = np.random.default_rng(reduction)
    for _ in range(40):
        height, width = rng.integers(150, 300, 2).tolist()
        background = rng.integers(256, size=(height, width, 3), dtype=np.uint8)
        image = background.copy()
        top, left = rng.integers((height, width))
        changed_height, changed_width = rng.integers(1, 50, size=2)
        image[top : top + changed_height, left : left + changed_width, rng.integers(3)] ^= 128
        frames = [
            create_synthetic_frame(tmp_path / "smoke", background, image),
            create_synthetic_frame(tmp_path / "clear", background, background),
            create_synthetic_frame(tmp_path / "coarse", background, background, quality=40),
        ]
        layers = PixelCache(1, device, frames).read_frame(frames[0], reduction)
        assert len(layers) == 2
        expected = np.pad(decode_own_jpeg(frames[0].image.read(), reduction), ((0, 300), (0, 300), (0, 0)))
        x, y = (rng.integers(100, size=2) // reduction).tolist()
        for x0, y0, x1, y1 in [(0, 0, width, height), (x, y, x + 120 // reduction, y + 120 // reduction)]:
            window = composite_window(plan_crop([layers], (x0, y0, x1, y1)), device)
            assert np.array_equal(window.cpu(), expected[y0:y1, x0:x1])


def test_frame_that_changed_everywhere_has_no_patch():
    assert encode_patch(create_landscape(), 255 - create_landscape(), 90) is None


@pytest.mark.parametrize("window_px", [20, 32, 45, 64])
def test_device_crop_matches_opencv_and_keeps_the_frames_in_order(device, window_px):
    images = [create_landscape(site) for site in range(2)]
    layers = [[Layer(torch.from_numpy(image).to(device))] for image in images]
    window = (7, 5, 7 + window_px, 5 + window_px)
    plans = [plan_crop([*layers, []], window, is_flipped) for is_flipped in (False, True)]
    crop, flipped_crop = assemble_crops(plans, (32, 32), device).images.cpu().numpy()
    expected = np.dstack([resize_image(image[5 : window[3], 7 : window[2]], 32, 32) for image in images])
    # torch antialiases with a triangle filter, and OpenCV with a box.
    assert np.abs(crop[..., :6] - expected.astype(int)).mean() < (1 if window_px == 64 else 0.2)
    assert not crop[..., 6:].any()
    assert np.array_equal(flipped_crop, crop[:, ::-1])


@pytest.mark.parametrize(("width", "height", "suffix"), [(100, 60, "jpg"), (640, 480, "png"), (2000, 1500, "jpg")])
def test_box_of_a_crop_encloses_what_the_frames_box_did(tmp_path, device, width, height, suffix):
    box = [0.55 * width, 0.3 * height, 0.65 * width, 0.5 * height]
    image = np.zeros((height, width, 3), np.uint8)
    image[round(box[1]) : round(box[3]), round(box[0]) : round(box[2])] = 255
    data = cv2.imencode(f".{suffix}", image)[1].tobytes()
    frame = Frame("smoke", store_blob(tmp_path / "smoke", data), width, height, "smoke", [box])
    settings = DetectorSettings()
    sampler = create_crop_sampler(settings, [frame], [], PixelCache(1, device))
    batch = assemble_crops(sample_examples(sampler, 0, range(30)), settings.crop_px, device)
    for crop, boxes in zip(batch.images.cpu().numpy(), batch.boxes_BM4.cpu(), strict=True):
        assert boxes[0].tolist() == pytest.approx(compute_bounding_box(crop[..., 0] > 127), abs=1.5)
        assert not boxes[1:].any()


@pytest.mark.parametrize("reduction", [0.8, 1.7, 3.1, 5])
def test_history_crop_keeps_its_box_and_smooths_fine_texture_as_prediction_does(tmp_path, device, reduction):
    width, height = round(192 * reduction), round(128 * reduction)
    image = np.random.default_rng(0).integers(100, size=(height, width, 1), dtype=np.uint8).repeat(3, axis=2)
    box = [width // 2, height // 2, width * 3 // 4, height * 3 // 4]
    image[box[1] : box[3], box[0] : box[2]] = 255
    blob = store_blob(tmp_path / "crop.jpg", encode_jpeg(image, 100))
    row = {"image": blob, "recent": None, "baseline": None, "width": width, "height": height, "boxes": [box]}
    plan = plan_history_crop(row, DetectorSettings(), np.random.default_rng(0), PixelCache(1, device))
    crop = assemble_crops([plan], (192, 128), device).images[0].cpu().numpy()
    assert plan.boxes_M4[0] == pytest.approx(compute_bounding_box(crop[..., 0] > 150), abs=1.5)
    assert crop[:50, :, 0].std() == pytest.approx(resize_image(image, 192, 128)[:50].std(), rel=0.3)
    assert not crop[..., 3:].any()
