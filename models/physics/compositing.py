"""Alpha compositing of smoke over a frame, in linear light."""

import numpy as np

LUMINANCE = np.array([0.2126, 0.7152, 0.0722], np.float32)
"""Rec. 709 weights of linear red, green and blue."""

MIN_TRANSMITTANCE = np.float32(1e-4)
"""Keeps the optical depth of fully opaque pixels finite."""

_LINEAR_LEVEL_COUNT = 2**14


def _build_linear_table() -> np.ndarray:
    """Return the linear value of every 8-bit sRGB code (IEC 61966-2-1)."""
    encoded = np.arange(256) / 255
    return np.where(encoded <= 0.04045, encoded / 12.92, ((encoded + 0.055) / 1.055) ** 2.4).astype(np.float32)


def _build_srgb_table(linear_table: np.ndarray) -> np.ndarray:
    """Return the nearest sRGB code of evenly spaced linear values from 0 to 1."""
    midpoints = (linear_table[1:] + linear_table[:-1]) / 2
    return np.searchsorted(midpoints, np.arange(_LINEAR_LEVEL_COUNT + 1) / _LINEAR_LEVEL_COUNT).astype(np.uint8)


_LINEAR_TABLE = _build_linear_table()
_SRGB_TABLE = _build_srgb_table(_LINEAR_TABLE)


def to_linear(srgb: np.ndarray) -> np.ndarray:
    """Decode uint8 sRGB to float32 linear light in [0, 1]."""
    return _LINEAR_TABLE.take(srgb)


def to_srgb(linear: np.ndarray) -> np.ndarray:
    """Encode linear light as uint8 sRGB, clipping to [0, 1]. This inverts `to_linear` exactly."""
    return _SRGB_TABLE.take((linear * _LINEAR_LEVEL_COUNT + 0.5).astype(np.int32), mode="clip")


def relight_layers(layers_HW4: np.ndarray, lights_LC: np.ndarray) -> np.ndarray:
    """Return premultiplied RGB (H, W, 3): the sum of three light layers, weighted by their lights' RGB colours."""
    return layers_HW4[..., :3] @ lights_LC.astype(np.float32)


def scale_optical_depth(alpha: np.ndarray, factor: float | np.ndarray) -> np.ndarray:
    """Return the opacity of smoke whose optical depth is `factor` times that of `alpha`."""
    transmittance = np.maximum(1 - alpha, MIN_TRANSMITTANCE)
    return 1 - np.exp(np.float32(factor) * np.log(transmittance))


def alpha_composite(colour_HW3: np.ndarray, alpha_HW: np.ndarray, background_HW3: np.ndarray) -> np.ndarray:
    """Composite premultiplied `colour_HW3` over `background_HW3`. Both are in linear light."""
    return colour_HW3 + background_HW3 * (1 - alpha_HW)[..., None]
