"""The expected error of a depth map, as a sigma of log depth, and the confidence that expresses it."""

from collections.abc import Iterable

import cv2
import numpy as np

from ugg4d.geometry.projection import fill_depth_holes
from ugg4d.geometry.viewport import limit_size
from ugg4d.imaging.filters import compute_local_range
from ugg4d.runtime.array_types import Map, Size

PRIOR_SIGMA = 0.04
"""The least sigma of depth that parallax has not measured. Its confidence is one half."""

_MAX_PIXELS = 256 * 200  # the filter sizes below suit this resolution
_MAX_DEVIATION = 0.5
_STEP_FACTOR, _RELIEF_FACTOR, _DISTANCE_FACTOR = 0.05, 0.15, 0.025


def compute_spread(depth: Map, predictions: Iterable[Map]) -> Map:
    """Return the smoothed RMS deviation of other `predictions` from `depth`, in log depth, after aligning their scales.

    All maps cover the same image, at any size. The result has the size of `depth`.
    """
    size = limit_size(depth.shape[::-1], _MAX_PIXELS)
    deviations = np.array([_resize_log_depth(other, size) for other in predictions]) - _resize_log_depth(depth, size)
    deviations -= np.median(deviations[:, ::4, ::4], (1, 2), keepdims=True)
    spread = np.sqrt(np.square(deviations.clip(-_MAX_DEVIATION, _MAX_DEVIATION)).mean(0))
    # Errors extend over whole surfaces, also to pixels at which a few predictions agree by chance.
    return cv2.resize((cv2.blur(spread, (3, 3)) + 2 * cv2.stackBlur(spread, (39, 39))) / 3, depth.shape[::-1])


def compute_confidence(depth: Map, sigma: Map) -> Map:
    """Return values from 0 to 1 that fall with the surfaces' `sigma`, near depth edges and beyond the median depth."""
    log_depth = _resize_log_depth(depth, limit_size(depth.shape[::-1], _MAX_PIXELS))
    relief = cv2.blur(np.abs(log_depth - cv2.blur(log_depth, (19, 19))), (9, 9))
    distance = np.maximum(log_depth - np.median(log_depth[::4, ::4]), 0)
    excess = _STEP_FACTOR * compute_local_range(log_depth, 2) + _RELIEF_FACTOR * relief + _DISTANCE_FACTOR * distance
    return 1 / np.sqrt(1 + 3 / PRIOR_SIGMA * (sigma + cv2.resize(excess, depth.shape[::-1])))


def _resize_log_depth(depth: Map, size: Size) -> Map:
    is_reduced = depth.shape[1] > size[0]
    interpolation = cv2.INTER_AREA if is_reduced else cv2.INTER_LINEAR
    return cv2.resize(np.log(fill_depth_holes(depth), dtype=np.float32), size, interpolation=interpolation)
