"""Sky segmentation, so that the sky can be excluded from point clouds.

The model predicts a large depth for open sky, but not for a wall or a ceiling. Sky beside a roof or between branches
gets their depth, so the mask is extended from the open sky by colour.
"""

from collections.abc import Iterable

import cv2
import numpy as np

from ugg4d.imaging.components import select_seeded_components
from ugg4d.imaging.morphology import compute_distance_to, dilate_mask, interpolate_push_pull
from ugg4d.runtime.array_types import Image, Map, Mask

_MIN_DEPTH_RATIO = 8.0  # to the lower quartile of the depth of textured pixels
_MAX_GRADIENT, _COLOUR_TOLERANCE, _MIN_BRIGHTNESS = 10, 14, 70  # grey levels
_MIN_AREA = 0.002  # of the frame
_FAR_QUANTILE = 0.95  # larger depths may be sky between branches
_MIN_BACKGROUND_DEPTH = 10.0  # median depths
_FRINGE_RADIUS, _SEARCH_RADIUS = 0.06, 0.2  # of the square root of the frame's area


def segment_sky(colour: Image, depth: Map) -> Mask:
    """Return the sky mask, including its partly covered border pixels. `colour` and `depth` are at map size."""
    grey = cv2.cvtColor(colour, cv2.COLOR_RGB2GRAY)
    smooth = cv2.morphologyEx(grey, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) < _MAX_GRADIENT
    textured = depth[::3, ::3][~smooth[::3, ::3]]
    if not len(textured) or (far := depth > _MIN_DEPTH_RATIO * np.quantile(textured, 0.25)).mean() < _MIN_AREA:
        return np.zeros_like(smooth)
    red, green, blue = cv2.split(colour.astype(np.int16))
    # Far fields are smooth too, but the sky is never green.
    lit = (np.maximum(grey, blue) > _MIN_BRIGHTNESS) & (green < np.maximum(red, blue) + 6)
    distant = far & smooth & lit
    open_sky = select_seeded_components(distant, np.arange(len(far))[:, None] < len(far) // 4)
    if open_sky.mean() < _MIN_AREA:
        return np.zeros_like(smooth)
    scale = depth.size**0.5
    near = compute_distance_to(open_sky) < _SEARCH_RADIUS * scale
    sky = select_seeded_components(distant, near)
    similar = _is_sky_coloured(colour, sky, 3 * _COLOUR_TOLERANCE)
    sky = select_seeded_components(sky | (near & smooth & lit & similar), sky)
    similar = _is_sky_coloured(colour, sky, _COLOUR_TOLERANCE)
    sky = select_seeded_components(sky | (near & similar), sky)
    return dilate_mask(sky | (similar & (compute_distance_to(sky) < _FRINGE_RADIUS * scale)), 1)


def estimate_far_depth(frames: Iterable[tuple[Image, Map]]) -> float:
    """Return the `_FAR_QUANTILE` of the non-sky depth in `frames`, which are (colour, depth) pairs of one shot."""
    object_depths = np.concatenate([depth[~segment_sky(colour, depth)][::5] for colour, depth in frames])
    return float(np.quantile(object_depths, _FAR_QUANTILE)) if len(object_depths) else np.inf


def compute_background_depth(depth: Map, sky: Mask, far_depth: float) -> float:
    """Return a finite depth for the sky, which bounds the error of a twig that is misclassified as sky."""
    object_depths = depth[::4, ::4][~sky[::4, ::4]]
    return max(far_depth, _MIN_BACKGROUND_DEPTH * float(np.median(object_depths))) if len(object_depths) else far_depth


def _is_sky_coloured(colour: Image, sky: Mask, tolerance: int) -> Mask:
    """Return where `colour` is within `tolerance` of the colour of the nearby `sky`."""
    expected = cv2.resize(interpolate_push_pull(colour[::4, ::4], sky[::4, ::4]).astype(np.uint8), sky.shape[::-1])
    return cv2.inRange(cv2.absdiff(expected, colour), (0, 0, 0), (tolerance,) * 3) > 0
