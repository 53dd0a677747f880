"""Depth for a moving object that was masked out and inpainted while the scene was solved."""

from ugg4d.depth.dynamic_depth import align_to_background
from ugg4d.imaging.components import select_seeded_components
from ugg4d.runtime.array_types import Map, Mask

_MAX_FOREGROUND_DEPTH_RATIO = 0.6  # to the static depth


def restore_masked_object(
    static_depth: Map, predicted_depth: Map, coarse_mask: Mask, motion_mask: Mask, measured_mask: Mask
) -> tuple[Map, Mask]:
    """Return the depth and mask of all moving objects. `predicted_depth` is of the original, unmasked image.

    The mask includes foreground that is connected to `coarse_mask` or `motion_mask` and well in front of
    `static_depth`, except in `measured_mask`, where parallax has confirmed the static depth.
    """
    seeds = coarse_mask | motion_mask
    object_depth = align_to_background(static_depth, predicted_depth, seeds)
    foreground = (object_depth < _MAX_FOREGROUND_DEPTH_RATIO * static_depth) & ~measured_mask
    return object_depth, select_seeded_components(seeds | foreground, seeds, connectivity=8)
