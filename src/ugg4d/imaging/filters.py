"""Edge-aware filters for maps at half the working size."""

import cv2
import numpy as np

from ugg4d.geometry.projection import EDGE_RATIO
from ugg4d.runtime.array_types import Float, Float32, Image, Map, UInt8
from ugg4d.runtime.kernels import kernel

_SNAP_RADIUS = 4
_SNAP_COLOUR_SCALE, _SNAP_BINS = 12.0, 16
_COLOUR_WEIGHTS = np.exp(-np.arange(766, dtype=np.float32) / (3 * _SNAP_COLOUR_SCALE))


def compute_local_range(values: Map, radius: int) -> Map:
    """Return the maximum minus the minimum of `values` in a square window."""
    return cv2.morphologyEx(values, cv2.MORPH_GRADIENT, np.ones((2 * radius + 1,) * 2, np.uint8))


def compute_edge_distances(
    colour: Image, log_depth: Map | None = None, per_grey_level: float = 0.3, per_log_depth: float = 30.0
) -> Float[np.ndarray, "2 H W"]:
    """Return each pixel's domain-transform distance to its left and upper neighbour: 1 if flat, more at edges."""
    guide = cv2.GaussianBlur(colour, (3, 3), 0).astype(np.float32)
    distances = np.ones((2, *colour.shape[:2]), np.float32)
    for distance, axis in ((distances[0, :, 1:], 1), (distances[1, 1:], 0)):
        distance += cv2.transform(np.abs(np.diff(guide, axis=axis)), np.full((1, 3), per_grey_level / 3))
        if log_depth is not None:
            distance += per_log_depth * np.abs(np.diff(log_depth, axis=axis))
    return distances


def blur_edge_aware(
    values: Float[np.ndarray, "H W C"], distances: Float[np.ndarray, "2 H W"], radius: float
) -> np.ndarray:
    """Blur over about `radius` pixels, but not across edges (Gastal and Oliveira's recursive filter, 2011)."""
    result, feedbacks = np.array(values, np.float32), np.exp(distances * np.float32(-(2**0.5) / (0.9 * radius)))
    horizontal, vertical = (
        cv2.merge([plane] * values.shape[2]) for plane in (cv2.transpose(feedbacks[0]), feedbacks[1])
    )
    for _ in range(2):  # the second pass has half the radius
        for feedback in (horizontal, vertical):
            result = cv2.transpose(result)
            _filter_columns(result.reshape(len(result), -1), feedback.reshape(len(feedback), -1))
    return result.reshape(values.shape)


def interpolate_edge_aware(
    values: Map, weights: Map, distances: Float[np.ndarray, "2 H W"], radius: float, zero_weight: float
) -> tuple[Map, Map]:
    """Return the weighted mean of `values` on the same surface within about `radius`, and the weight found there.

    Where that weight is low, the mean falls back on five times the radius, and then on 0 with weight `zero_weight`.
    """
    near = blur_edge_aware(cv2.merge([values * weights, weights]), distances, radius)
    mixed = near + 0.05 * blur_edge_aware(near, distances, 5 * radius)
    return mixed[..., 0] / (mixed[..., 1] + zero_weight), near[..., 1]


@kernel
def _filter_columns(values: Float32[np.ndarray, "H N"], feedback: Float32[np.ndarray, "H N"]) -> None:
    """Filter `values` in place, downwards and then upwards, and square `feedback` for the next pass."""
    for y in range(1, len(values)):
        for x in range(values.shape[1]):
            values[y, x] += feedback[y, x] * (values[y - 1, x] - values[y, x])
    for y in range(len(values) - 1, 0, -1):
        for x in range(values.shape[1]):
            values[y - 1, x] += feedback[y, x] * (values[y, x] - values[y - 1, x])
            feedback[y, x] *= feedback[y, x]


def dilate_foreground(disparity: Map, ratio: float = EDGE_RATIO) -> Map:
    """Dilate the nearer surface by a pixel at steps of more than `ratio`, so that it owns partly covered pixels."""
    nearest = cv2.dilate(disparity, None)
    return np.where(nearest > ratio * disparity, nearest, disparity)


def snap_to_edges(log_depth: Map, colour: Image) -> Map:
    """Sharpen ramps between surfaces into steps at the edges of `colour`. Slanted surfaces are unchanged."""
    return _compute_weighted_median(log_depth, colour, compute_local_range(log_depth, _SNAP_RADIUS))


@kernel
def _compute_weighted_median(
    values: Float32[np.ndarray, "H W"], colour: UInt8[np.ndarray, "H W 3"], span: Float32[np.ndarray, "H W"]
) -> Float32[np.ndarray, "H W"]:
    """Where `span` indicates a depth edge, take the window's median, weighted by colour similarity."""
    height, width = values.shape
    result, bins = np.empty_like(values), np.empty((2 * _SNAP_BINS + 1, 2), np.float32)
    for y in range(height):
        for x in range(width):
            centre = result[y, x] = values[y, x]
            if span[y, x] < 0.15:
                continue
            for k in range(2 * _SNAP_BINS + 1):
                bins[k, 0] = bins[k, 1] = 0
            # The window stays symmetric at the border, or it would flatten slopes there.
            radius_y, radius_x = min(_SNAP_RADIUS, y, height - 1 - y) // 2, min(_SNAP_RADIUS, x, width - 1 - x) // 2
            bin_scale, remaining = np.float32(_SNAP_BINS) / span[y, x], np.float32(0)
            red, green, blue = np.int32(colour[y, x, 0]), np.int32(colour[y, x, 1]), np.int32(colour[y, x, 2])
            for i in range(-radius_y, radius_y + 1):
                for j in range(-radius_x, radius_x + 1):
                    v, u = np.uint64(y + 2 * i), np.uint64(x + 2 * j)
                    difference = abs(colour[v, u, 0] - red) + abs(colour[v, u, 1] - green) + abs(colour[v, u, 2] - blue)
                    weight, value = _COLOUR_WEIGHTS[np.uint64(difference)], values[v, u]
                    bin_index = np.uint32((value - centre) * bin_scale + np.float32(_SNAP_BINS + 0.5))
                    bins[bin_index, 0] += weight
                    bins[bin_index, 1] += weight * value
                    remaining += np.float32(0.5) * weight
            for k in range(2 * _SNAP_BINS + 1):
                remaining -= bins[k, 0]
                if remaining <= 0:
                    result[y, x] = bins[k, 1] / bins[k, 0]
                    break
    return result
