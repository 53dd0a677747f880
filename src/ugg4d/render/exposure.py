"""Match the exposure, white balance and vignetting of the layers of a view."""

from collections.abc import Sequence

import cv2
import numpy as np

from ugg4d.geometry.viewport import limit_size
from ugg4d.render.layer import Layer
from ugg4d.runtime.array_types import Float32, Map, Series, Size

_GAIN_PIXELS = 2000
_BLACK_LEVEL = 8
"""Added to each colour, so that ratios of dark pixels are stable."""
_MAX_LOG_GAIN, _MIN_OVERLAP = 1.6, 0.02
_MIN_DISPARITY_RATIO = 0.6
"""Below this, two layers show different surfaces."""
_MAX_ERROR = 0.02
"""In image sides: the error at which a pixel's weight in the estimate is a quarter."""
_LOCAL_PASSES = ((5.0, 0.5), (2.5, 0.3), (1.2, 0.2))
"""Each pass's radius in cells, and the difference in log colour beyond which it suspects a mismatch, not exposure."""


def estimate_gains(layers: Sequence[Layer], reference_weights: Series) -> Float32[np.ndarray, "N h w 3"]:
    """Return a smooth gain for each layer that gives it the layers' mean exposure by `reference_weights`."""
    size = limit_size(layers[0].disparity.shape[::-1], _GAIN_PIXELS)
    log_gains = np.zeros((len(layers), *size[::-1], 3), np.float32)
    reference, reference_quality = log_gains[0].copy(), np.zeros(size[::-1], np.float32)
    reference_disparity = reference_quality.copy()
    for layer, log_gain in zip(layers, log_gains, strict=True):
        colour = _average_cells(layer.colour, size)
        is_valid = _average_cells(cv2.compare(layer.disparity, 0.0, cv2.CMP_GT), size) == 255
        quality = is_valid / (1 + _average_cells(layer.error, size) / np.float32(_MAX_ERROR)) ** 2
        log_colour, weight = np.log(colour.astype(np.float32) + _BLACK_LEVEL), quality * reference_quality
        disparity = _average_cells(layer.disparity, size)
        weight *= np.minimum(disparity, reference_disparity) > _MIN_DISPARITY_RATIO * np.maximum(
            disparity, reference_disparity
        )
        if (overlap := weight > weight.max() / 4).mean() > _MIN_OVERLAP:
            median = np.median((reference - log_colour)[overlap], axis=0)
            if np.abs(median).max() < _MAX_LOG_GAIN:  # or the layers show different things, and are cross-faded
                log_gain += median
                for sigma, tolerance in _LOCAL_PASSES:
                    residual = reference - log_colour - log_gain
                    log_gain += _interpolate_residual(residual, weight / weight.max(), sigma, tolerance)
        # A later layer extends the reference only where the earlier ones are missing or much worse.
        is_better = quality > 4 * reference_quality
        reference[is_better], reference_quality[is_better] = (log_colour + log_gain)[is_better], quality[is_better]
        reference_disparity[is_better] = disparity[is_better]
    gains = np.exp(log_gains)
    return gains * np.tensordot(np.float32(reference_weights / reference_weights.sum()), 1 / gains, 1)


def _interpolate_residual(residual: np.ndarray, weight: Map, sigma: float, tolerance: float) -> np.ndarray:
    """Return the local robust mean of `residual`. It tends to 0 far from any `weight`."""
    weight = weight / np.square(1 + np.square(residual / tolerance).max(-1))
    low_pass = cv2.GaussianBlur(np.dstack([residual * weight[..., None], weight]), (0, 0), sigma)
    return low_pass[..., :3] / (low_pass[..., 3:] + 0.005)


def _average_cells(values: np.ndarray, size: Size) -> np.ndarray:
    # Area averaging is much faster by an integer factor.
    return cv2.resize(cv2.resize(values, (4 * size[0], 4 * size[1])), size, interpolation=cv2.INTER_AREA)
