"""Aligning an earlier frame of a view with a later one, in position and in exposure."""

import cv2
import numpy as np

TRACKING_WIDTH_PX = 480
MAX_CORNER_COUNT = 120
MIN_CORNER_QUALITY = 1e-4  # Relative to the best corner, which a caption or a mast can make very strong.
MIN_INLIER_COUNT = 12
INLIER_DISTANCE_PX = 0.4
MIN_SHIFT_PX = 0.15  # Interpolation blurs more than a smaller shift misaligns.
EXPOSURE_STRIDE = 8
EXPOSURE_BIN_EDGES = np.arange(0, 257, 32)
MIN_BIN_PIXEL_COUNT = 30


def _extract_detail(image_HW3: np.ndarray, stride: int) -> np.ndarray:
    """Return the uint8 local contrast at 1/`stride` size, which changes little with the light."""
    grey = cv2.cvtColor(image_HW3, cv2.COLOR_RGB2GRAY)
    grey = cv2.resize(grey, None, fx=1 / stride, fy=1 / stride, interpolation=cv2.INTER_AREA).astype(np.float32)
    local_mean = cv2.blur(grey, (9, 9))
    return (128 + 500 * (grey - local_mean) / (local_mean + 30)).clip(0, 255).astype(np.uint8)


def _estimate_motion(corners: np.ndarray, target_detail: np.ndarray, source_detail: np.ndarray) -> np.ndarray | None:
    """Return the (2, 3) similarity transform from target to source pixels, or None if too few corners agree."""
    tracked, status, _ = cv2.calcOpticalFlowPyrLK(
        target_detail, source_detail, corners, corners.copy(), winSize=(15, 15), maxLevel=2
    )
    is_tracked = status.ravel() == 1
    if is_tracked.sum() < MIN_INLIER_COUNT:
        return None
    # RANSAC ignores corners on clouds, and on captions that stay fixed while the camera shakes.
    transform, inliers = cv2.estimateAffinePartial2D(
        corners[is_tracked], tracked[is_tracked], ransacReprojThreshold=INLIER_DISTANCE_PX
    )
    return transform if transform is not None and inliers.sum() >= MIN_INLIER_COUNT else None


def _warp_image(image_HW3: np.ndarray, transform: np.ndarray, stride: int) -> np.ndarray:
    """Resample `image_HW3` by a `transform` that was estimated at 1/`stride` size."""
    height, width = image_HW3.shape[:2]
    transform = transform * (1, 1, stride)
    frame_corners = np.array([[0, 0, 1], [width, 0, 1], [0, height, 1], [width, height, 1]])
    if np.abs(frame_corners @ transform.T - frame_corners[:, :2]).max() < MIN_SHIFT_PX:
        return image_HW3
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image_HW3, transform, (width, height), flags=flags, borderMode=cv2.BORDER_REPLICATE)


def match_exposure(source_HW3: np.ndarray, target_HW3: np.ndarray) -> np.ndarray:
    """Return `source_HW3` under the tone curve, per channel, that brings most of its pixels to `target_HW3`."""
    levels = np.arange(256)
    curves = np.empty((256, 1, 3), np.uint8)
    for channel in range(3):
        source = source_HW3[::EXPOSURE_STRIDE, ::EXPOSURE_STRIDE, channel].ravel()
        difference = target_HW3[::EXPOSURE_STRIDE, ::EXPOSURE_STRIDE, channel].ravel().astype(np.int16) - source
        bin_indices = np.digitize(source, EXPOSURE_BIN_EDGES)
        bin_masks = [bin_indices == index for index in np.flatnonzero(np.bincount(bin_indices) >= MIN_BIN_PIXEL_COUNT)]
        knots = [(source[mask].mean(), np.median(difference[mask])) for mask in bin_masks] or [(0, 0)]
        knot_levels, knot_offsets = np.transpose(knots)
        offsets = np.interp(levels, knot_levels, knot_offsets)
        curves[:, 0, channel] = (levels + offsets).round().clip(0, 255)
    return cv2.LUT(source_HW3, curves)


def register_images(sources: list[np.ndarray], target_HW3: np.ndarray) -> list[np.ndarray]:
    """Return each of `sources` aligned with `target_HW3` and matched to its exposure.

    All images are uint8 RGB of one size. A source in which no motion can be measured, as in fog, is not moved.
    """
    stride = max(1, round(target_HW3.shape[1] / TRACKING_WIDTH_PX))
    target_detail = _extract_detail(target_HW3, stride)
    corners = cv2.goodFeaturesToTrack(
        target_detail, MAX_CORNER_COUNT, MIN_CORNER_QUALITY, max(3, target_detail.shape[1] // 28)
    )
    registered = []
    for source in sources:
        transform = (
            None if corners is None else _estimate_motion(corners, target_detail, _extract_detail(source, stride))
        )
        aligned = source if transform is None else _warp_image(source, transform, stride)
        registered.append(match_exposure(aligned, target_HW3))
    return registered
