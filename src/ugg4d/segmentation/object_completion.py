"""Extension of moving regions to the parts of the same objects that are at rest, such as a sitting cat's body."""

import cv2
import numpy as np

from ugg4d.geometry.poses import normalise_vectors
from ugg4d.imaging.components import select_seeded_components
from ugg4d.imaging.morphology import interpolate_push_pull
from ugg4d.runtime.array_types import Float32, Map
from ugg4d.runtime.stack import CachedStack, Stack

_MIN_RELATIVE_SIMILARITY = 0.5  # to the mean moving patch, as a fraction of the median moving patch's
_MAX_LOG_DEPTH_DIFFERENCE = 0.2
_PROPOSAL_PROBABILITY = 0.9
_MIN_WIDTH = 3  # patches; those on an outline resemble the object too


def propose_static_parts(features: Stack, depth: Stack, probabilities: Stack) -> Stack:
    """Raise `probabilities` [K,h,w] on wide areas that touch a moving region and resemble it in `features` and `depth`.

    The result is only a context for the motion network, which decides on the areas and draws their outlines.
    """
    mean = np.mean([grid.mean((0, 1), np.float32) for grid in features], 0)

    def read_patches(index: int) -> tuple[Float32[np.ndarray, "rows columns D"], Map]:
        grid = normalise_vectors(features[index] - mean)
        return grid, cv2.resize(probabilities[index], grid.shape[1::-1], interpolation=cv2.INTER_AREA)

    indices = range(len(features))
    prototype = sum(np.tensordot(np.square(labels), grid, 2) for grid, labels in map(read_patches, indices))
    similarities = np.concatenate([grid[labels > 0.5] @ prototype for grid, labels in map(read_patches, indices)])
    threshold = _MIN_RELATIVE_SIMILARITY * np.median(similarities) if len(similarities) else np.inf

    def extend_regions(index: int) -> Map:
        (grid, labels), probability = read_patches(index), probabilities[index]
        moving, window = labels > 0.5, np.ones((_MIN_WIDTH, _MIN_WIDTH), np.uint8)
        if not moving.any():
            return probability
        log_depth = cv2.resize(np.log(depth[index]), moving.shape[::-1], interpolation=cv2.INTER_AREA)
        is_near = np.abs(log_depth - interpolate_push_pull(log_depth, moving)) < _MAX_LOG_DEPTH_DIFFERENCE
        wide = (
            cv2.morphologyEx(np.uint8((grid @ prototype > threshold) & is_near & ~moving), cv2.MORPH_OPEN, window) > 0
        )
        if not (wide := wide & select_seeded_components(wide | moving, moving)).any():
            return probability
        whole = cv2.resize(np.float32(wide | moving), probability.shape[::-1])
        return np.maximum(probability, _PROPOSAL_PROBABILITY * (2 * whole - 1).clip(0, 1))

    return CachedStack(Stack(len(features), extend_regions), np.float32)
