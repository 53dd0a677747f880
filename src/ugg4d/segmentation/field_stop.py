"""Detection of a field stop: the black surround of an endoscope's, a microscope's or a circular fisheye's image."""

import cv2
import numpy as np

from ugg4d.imaging.morphology import dilate_mask
from ugg4d.runtime.array_types import Mask
from ugg4d.segmentation.letterbox import BLACK_LEVEL, GreyFrames

# Lengths are in pixels at map size.
_EDGE_WIDTH = 3
_MARGIN = 2  # for the bright fringe of the stop's edge
_MIN_SURROUND_AREA, _MIN_PART_AREA = 0.01, 0.02  # fractions of the frame
_MIN_FIELD_EXTENT = 0.75  # of the frame's width or height; a smaller field is an object on a black backdrop
_MIN_SOLIDITY = 0.97
_MIN_LIT_EDGE_FRACTION = 0.6


def find_field_stop_mask(greys: GreyFrames, bars: Mask) -> Mask:
    """Find a black region that covers all four corners, around one convex field with the same outline in every frame.

    This needs no camera motion. `bars` are the letterbox bars, which do not count as a field stop.
    """
    empty, brightest = np.zeros_like(bars), greys.max(0)
    lit = brightest >= BLACK_LEVEL
    if lit[[0, 0, -1, -1], [0, -1, 0, -1]].any():
        return empty
    contours = cv2.findContours(lit.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    parts = [contour for contour in contours if cv2.contourArea(contour) > _MIN_PART_AREA * lit.size]
    if not parts or (np.ptp(np.concatenate(parts), axis=(0, 1)) / lit.shape[::-1]).max() < _MIN_FIELD_EXTENT:
        return empty
    # A shadow may reach the stop and split the field, so the hull replaces an outline that is far from convex.
    hull = cv2.convexHull(np.concatenate(parts))
    is_convex = len(parts) == 1 and cv2.contourArea(parts[0]) > _MIN_SOLIDITY * cv2.contourArea(hull)
    outline = parts[0] if is_convex else hull
    field = cv2.fillPoly(np.zeros_like(brightest), [outline], 1).view(bool)
    surround = ~dilate_mask(field | bars, _EDGE_WIDTH)
    if surround.mean() < _MIN_SURROUND_AREA or np.percentile(brightest[surround], 90) > BLACK_LEVEL / 2:
        return empty
    # An object's silhouette on a black backdrop changes, so its edge is black in the other frames.
    edge = field & dilate_mask(~field, _EDGE_WIDTH) & ~dilate_mask(~field, 1)
    if (np.quantile(greys[:, edge], 0.25, axis=0) >= BLACK_LEVEL).mean() < _MIN_LIT_EDGE_FRACTION:
        return empty
    return dilate_mask(~field, _MARGIN)
