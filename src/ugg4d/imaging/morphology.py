"""Binary morphology, distance transforms and push-pull hole filling."""

import cv2
import numpy as np

from ugg4d.runtime.array_types import Map, Mask


def interpolate_push_pull(values: np.ndarray, weight: Map | Mask) -> np.ndarray:
    """Fill an [H,W] or [H,W,C] array by push-pull interpolation. Pixels with `weight` 1 keep their values."""
    weight = weight.astype(np.float32)
    return _fill_from_pyramid(values.astype(np.float32) * expand_to_channels(weight, values), weight)


def expand_to_channels(weight: Map | Mask, like: np.ndarray) -> np.ndarray:
    """Add a channel axis to `weight` if `like` has one."""
    return weight[..., None] if like.ndim == 3 else weight


def compute_distance_to(mask: Mask) -> Map:
    """Return the distance, in pixels, to the nearest true pixel of `mask`."""
    return cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, 3)


def dilate_mask(mask: Mask, radius: float) -> Mask:
    return cv2.dilate(mask.view(np.uint8), make_disc(radius)).view(bool)


def close_mask(mask: Mask, radius: float) -> Mask:
    """Close `mask` with a disc of `radius`, at a cost independent of `radius`."""
    return mask | (compute_distance_to(compute_distance_to(mask) > radius) > radius)


def make_disc(radius: float) -> np.ndarray:
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * round(radius) + 1,) * 2)


def _fill_from_pyramid(weighted: np.ndarray, weight: Map) -> np.ndarray:
    mean = weighted / expand_to_channels(np.maximum(weight, 1e-20), weighted)
    if max(weight.shape) == 1 or weight.min() >= 1:
        return mean
    coarse = _fill_from_pyramid(2 * cv2.pyrDown(weighted), 2 * cv2.pyrDown(weight))
    upsampled = cv2.resize(coarse, weight.shape[::-1])
    return upsampled + (mean - upsampled) * expand_to_channels(np.minimum(weight, 1), weighted)
