"""Detection of a backdrop of one colour, as around a rendered or cut-out object. It is not a surface of the scene."""

import cv2
import numpy as np

from ugg4d.imaging.components import select_seeded_components
from ugg4d.imaging.morphology import dilate_mask
from ugg4d.runtime.array_types import Image, Mask

_TOLERANCE, _FRINGE_TOLERANCE = 2, 8  # grey levels; a real wall's shading exceeds the first
_MIN_BORDER_FRACTION = 0.7
_MIN_AREA = 0.15  # fraction of the frame


def segment_backdrop(colour: Image) -> Mask:
    """Return the pixels that have the colour of most of the image's border, with their partly covered neighbours."""
    border = np.concatenate([colour[0], colour[-1], colour[:, 0], colour[:, -1]])
    backdrop_colour = np.median(border, 0)
    empty = np.zeros(colour.shape[:2], bool)
    if (np.abs(border - backdrop_colour).max(1) <= _TOLERANCE).mean() < _MIN_BORDER_FRACTION:
        return empty
    exact, similar = (
        cv2.inRange(colour, backdrop_colour - tolerance, backdrop_colour + tolerance) > 0
        for tolerance in (_TOLERANCE, _FRINGE_TOLERANCE)
    )
    if exact.mean() < _MIN_AREA or similar.all():
        return empty
    return dilate_mask(select_seeded_components(similar, exact), 1)
