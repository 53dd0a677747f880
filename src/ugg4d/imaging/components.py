"""Select connected components of a mask."""

import cv2
import numpy as np

from ugg4d.runtime.array_types import Mask


def select_seeded_components(mask: Mask, seeds: Mask, connectivity: int = 4) -> Mask:
    """Return the components of `mask` that contain a pixel of `seeds`. `connectivity` is 4 or 8."""
    count, labels = cv2.connectedComponents(mask.view(np.uint8), connectivity=connectivity)
    return (np.bincount(labels[seeds & mask], minlength=count) > 0)[labels]


def remove_small_components(mask: Mask, min_fraction: float) -> Mask:
    """Return the 8-connected components of `mask` that cover more than `min_fraction` of the image."""
    labels = cv2.connectedComponents(mask.view(np.uint8))[1]
    return mask & (np.bincount(labels.ravel()) > min_fraction * mask.size)[labels]
