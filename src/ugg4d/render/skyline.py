"""Keep roofs, masts and chimneys in one piece when they are warped in front of the sky."""

import cv2
import numpy as np

from ugg4d.geometry.projection import fill_depth_holes
from ugg4d.geometry.viewport import downsample_image
from ugg4d.imaging.morphology import compute_distance_to
from ugg4d.runtime.array_types import Image, Map
from ugg4d.segmentation.sky import segment_sky

_MAX_HALF_WIDTH, _SKY_MARGIN = 0.02, 0.012
"""In image sides: of the structures whose own depth is replaced, and of the sky that moves with them."""
_MAX_PROTRUSION = 0.12
"""In image sides. Anything farther from a solid object, such as a wire or a bird, keeps its depth."""


def attach_skyline(disparity: Map, image: Image) -> Map:
    """Give thin structures and outlines against the sky the disparity of the nearest solid object.

    Their estimated disparity mixes with the sky's. A margin of sky may move with them, because it has no texture.
    """
    sky, side = segment_sky(downsample_image(image, disparity.shape[::-1]), 1 / disparity), np.sqrt(disparity.size)
    solid = compute_distance_to(sky) > _MAX_HALF_WIDTH * side
    if not sky.any() or not solid.any():
        return disparity
    fringe = ~solid & (compute_distance_to(~sky) < _SKY_MARGIN * side)
    fringe &= compute_distance_to(solid) < _MAX_PROTRUSION * side
    nearest = np.exp(cv2.GaussianBlur(np.log(fill_depth_holes(disparity * solid)), (0, 0), _MAX_HALF_WIDTH * side / 2))
    return np.where(fringe, nearest, np.where(sky, np.median(disparity[sky]), disparity))
