"""Blur the pixels of a view whose depth is unmeasured, since a soft edge looks better than a misplaced one."""

from collections.abc import Sequence

import cv2
import numpy as np

from ugg4d.imaging.morphology import compute_distance_to, interpolate_push_pull
from ugg4d.render.blend import Blend
from ugg4d.render.layer import Layer
from ugg4d.runtime.array_types import Image, Map

_BASE_SIGMA = 0.0023
"""In image sides."""
_MAX_LEVELS = 5
_SIGMA_PER_ERROR = 0.5
_ERROR_PER_HOLE_DISTANCE = 0.6


def estimate_blur_level(blend: Blend, primary: Sequence[Layer]) -> Map:
    """Return the number of octaves of detail that each pixel's position error destroys."""
    weight = blend.weights[: len(primary)].sum(0)
    observed = weight > 0
    error = blend.blend_maps([layer.known_error for layer in primary]) / np.maximum(weight, 1e-9)
    hole_distance = (compute_distance_to(observed) / np.float32(np.sqrt(observed.size))).clip(0, 1)
    error = cv2.blur(interpolate_push_pull(error, observed), (9, 9)) + _ERROR_PER_HOLE_DISTANCE * hole_distance
    return np.log2(1 + _SIGMA_PER_ERROR / _BASE_SIGMA * error)


def blur_by_level(image: Image, level: Map) -> Image:
    """Blur each pixel by `level` octaves, and by at least one."""
    size = image.shape[1::-1]
    result = cv2.GaussianBlur(image, (0, 0), _BASE_SIGMA * np.sqrt(size[0] * size[1]))
    for index in range(1, min(int(np.ceil(level.max())), _MAX_LEVELS)):
        sigma = _BASE_SIGMA * (2 ** (index + 1) - 1) * np.sqrt(size[0] * size[1])
        factor = max(1, int(sigma / 2))
        small = cv2.resize(image, (max(1, size[0] // factor), max(1, size[1] // factor)), interpolation=cv2.INTER_AREA)
        weight = (level - index).clip(0, 1)
        result = cv2.blendLinear(
            cv2.resize(cv2.GaussianBlur(small, (0, 0), sigma / factor), size), result, weight, 1 - weight
        )
    return result
