"""The stage that removes real smoke, inpaints it again, and compares the result with the original."""

from collections import defaultdict
from typing import NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from skimage.metrics import structural_similarity

from plumeforge.cluster.cache.stages import StageContext
from plumeforge.cluster.storage import StoragePath
from plumeforge.errors import InputError
from plumeforge.models.generative.perception import VggFeatures, compute_one_nn_accuracy, compute_vgg_distance_map
from plumeforge.pipelines.datasets.frames import read_stored_frames
from plumeforge.pipelines.imaging.codecs import encode_jpeg
from plumeforge.pipelines.imaging.drawing import draw_contact_sheet
from plumeforge.pipelines.imaging.resizing import resize_image
from plumeforge.pipelines.imaging.scenes import estimate_sensor_noise
from plumeforge.pipelines.serving.weights import load_weights
from plumeforge.pipelines.simulation.outlines import add_density_noise
from plumeforge.pipelines.synthesis.painted import InpaintingPredictor
from plumeforge.pipelines.training.painting import estimate_opacity, remove_smoke

SIDE_PX = 256
VGG_BLOCK_COUNT = 3
BASELINES = ("telea", "black")
REGIONS = ("mask", "whole")
SHEET_FRAME_COUNT = 8
MIN_FRAME_COUNT = 2


class _Comparison(NamedTuple):
    """One image against the real one, averaged over a region."""

    ssim: float
    squared_error: float
    vgg_distance: float
    embedding: np.ndarray


def _pool_features(feature_maps: list[torch.Tensor], region: np.ndarray) -> np.ndarray:
    """Return the concatenation of each (1, C, H, W) map's L2-normalised sum over the boolean `region`."""
    region_11HW = torch.from_numpy(region).float()[None, None]
    vectors = []
    for features in feature_maps:
        weights = F.adaptive_avg_pool2d(region_11HW, (features.shape[-2], features.shape[-1]))
        vectors.append(F.normalize((features * weights).sum((2, 3)))[0])
    return torch.cat(vectors).numpy()


def _reconstruct_smoke(
    real: np.ndarray, mask: np.ndarray, inpaint: InpaintingPredictor, methods: list[str], seed: int
) -> dict[str, np.ndarray]:
    """Return `real` and each method's image. A method sees the smoke-free image and `mask`, never the smoke."""
    smoke_free = remove_smoke(real, mask)
    opacity = add_density_noise(estimate_opacity(mask), np.random.default_rng(seed))
    baselines = {"telea": smoke_free, "black": np.where(mask[..., None], 0, real)}
    painted = inpaint(smoke_free, opacity, estimate_sensor_noise(smoke_free))
    return {"real": real} | {method: baselines.get(method, painted) for method in methods}


def _compare_images(
    images: dict[str, np.ndarray], mask: np.ndarray, vgg: VggFeatures
) -> dict[tuple[str, str], _Comparison]:
    """Compare each of `images` with `images["real"]`. The keys are a method and a region."""
    real = images["real"]
    features = {method: vgg(torch.tensor(image).permute(2, 0, 1)[None] / 255) for method, image in images.items()}
    comparisons = {}
    for method, image in images.items():
        ssim = structural_similarity(real, image, channel_axis=2, full=True)[1].mean(axis=2)
        squared_error = (cv2.absdiff(real, image).astype(float) ** 2).mean(axis=2)
        vgg_distance = compute_vgg_distance_map(features["real"], features[method])[0].numpy()
        for region_name, region in (("whole", np.ones_like(mask)), ("mask", mask)):
            comparisons[method, region_name] = _Comparison(
                ssim=ssim[region].mean(),
                squared_error=squared_error[region].mean(),
                vgg_distance=vgg_distance[region].mean(),
                embedding=_pool_features(features[method], region),
            )
    return comparisons


def _summarise_comparisons(generated: list[_Comparison], real: list[_Comparison]) -> dict[str, float]:
    squared_errors = np.maximum([comparison.squared_error for comparison in generated], 1e-6)
    return {
        "ssim": float(np.mean([comparison.ssim for comparison in generated])),
        "psnr": float(np.mean(10 * np.log10(255**2 / squared_errors))),
        "vgg_distance": float(np.mean([comparison.vgg_distance for comparison in generated])),
        "one_nn_accuracy": compute_one_nn_accuracy(
            np.array([comparison.embedding for comparison in real]),
            np.array([comparison.embedding for comparison in generated]),
        ),
    }


@torch.no_grad()
def measure_image_quality(
    context: StageContext, painter: StoragePath, methods: list[str], frames: StoragePath, weights: list[StoragePath]
) -> dict[str, dict[str, float]]:
    """Return SSIM, PSNR, VGG distance and 1-NN accuracy by `<method>_<region>`, and write a contact sheet.

    `painter` holds the generator, `frames` real smoke with masks, and `weights` VGG's weights, if any. `methods` are
    the generator's name, and any of `BASELINES`.
    """
    inpaint = InpaintingPredictor(painter)
    vgg = VggFeatures(load_weights(weights), VGG_BLOCK_COUNT)
    masked_frames = [frame for frame in read_stored_frames(frames) if frame.has_outline and frame.boxes]
    comparisons: dict[tuple[str, str], list[_Comparison]] = defaultdict(list)
    sheet_methods = ["real", *methods[:2]]
    sheet_images: list[np.ndarray] = []
    for frame_number, frame in enumerate(masked_frames, 1):
        real = resize_image(frame.read_pixels(), SIDE_PX, SIDE_PX)
        mask = resize_image(frame.read_opacity(), SIDE_PX, SIDE_PX) > 127
        if not mask.any():
            continue
        images = _reconstruct_smoke(real, mask, inpaint, methods, seed=frame_number)
        for key, comparison in _compare_images(images, mask, vgg).items():
            comparisons[key].append(comparison)
        if len(sheet_images) < SHEET_FRAME_COUNT * len(sheet_methods):
            sheet_images += [images[method] for method in sheet_methods]
        context.report_progress(frame_number, len(masked_frames))

    frame_count = len(comparisons["real", "mask"])
    if frame_count < MIN_FRAME_COUNT:
        raise InputError(f"data.masks_test needs at least {MIN_FRAME_COUNT} images with masks; got {frame_count}")
    sheet = draw_contact_sheet(sheet_images, 2 * len(sheet_methods))
    (context.output_path / f"{'-'.join(sheet_methods)}.jpg").write(encode_jpeg(sheet))
    return {
        f"{method}_{region}": _summarise_comparisons(comparisons[method, region], comparisons["real", region])
        for region in REGIONS
        for method in methods
    }
