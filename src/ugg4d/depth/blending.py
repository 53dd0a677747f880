"""Combination of two depth maps of one image, of which only one has accurate outlines."""

import cv2
import numpy as np

from ugg4d.imaging.filters import blur_edge_aware, compute_edge_distances, compute_local_range
from ugg4d.runtime.array_types import Image, Map

_RADIUS = 12.0  # pixels at map size
_DISTANCE_PER_LOG_DEPTH = 60.0  # pixels
_OUTLIER_SCALE, _EDGE_TOLERANCE = 0.3, 0.15  # in log depth


def blend_coarse_shape(sharp: Map, coarse: Map, colour: Image, fraction: float) -> Map:
    """Return `sharp` at the scale of `coarse`, with each surface moved by `fraction` of the way to that of `coarse`."""
    log_sharp, log_coarse = np.log(sharp), np.log(coarse)
    offset = np.median((log_coarse - log_sharp)[::4, ::4])
    difference = log_coarse - log_sharp - offset
    weight = 1 / (1 + np.square(difference / _OUTLIER_SCALE))
    weight /= 1 + np.square(compute_local_range(log_coarse, 2) / _EDGE_TOLERANCE)
    distances = compute_edge_distances(colour, log_sharp, 0, _DISTANCE_PER_LOG_DEPTH)
    total, weight = cv2.split(blur_edge_aware(cv2.merge([difference * weight, weight]), distances, _RADIUS))
    return np.exp(log_sharp + offset + fraction * total / (weight + 0.02))
