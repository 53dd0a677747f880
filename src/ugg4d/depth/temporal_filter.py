"""Temporally consistent keyframe depth in a shot with moving objects."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from ugg4d.depth.dynamic_depth import (
    align_to_background,
    compute_background_mask,
    extend_interior_depth,
    fuse_static_depth,
    stabilise_depth,
    transfer_detail,
)
from ugg4d.depth.object_placement import place_objects
from ugg4d.depth.propagation import GreyView, compute_flow_confidence, transfer_depth
from ugg4d.geometry.alignment import compute_depth_ratio
from ugg4d.imaging.filters import snap_to_edges
from ugg4d.imaging.masks import resize_mask
from ugg4d.matching.optical_flow import warp_image
from ugg4d.render.raster import warp_depth
from ugg4d.runtime.array_types import Indices, Map, Mask
from ugg4d.runtime.stack import DiskBackedStack, Stack
from ugg4d.runtime.subsampling import count_within_radius
from ugg4d.runtime.threads import threaded_map
from ugg4d.sfm.bundle.problem import Problem, State

_SOURCE_OFFSETS = (-8, -5, -3, -2, -1, 1, 2, 3, 5, 8)  # of the keyframes that may see behind a moving object
_SMOOTHING_PASSES = 2

type DepthPredictor = Callable[[Indices], Stack | None]
"""Returns the model's depth for the given frame indices, or None if their priors are already that."""


def repredict_depth(
    priors: Stack, frame_indices: Indices, motion_masks: Mapping[int, Mask], predict: DepthPredictor
) -> Stack:
    """Replace the `priors` of the keyframes in `motion_masks` by new predictions at the same scale.

    Depth that was propagated by flow is torn at moving objects.
    """
    if not motion_masks or (predictions := predict(frame_indices[list(motion_masks)])) is None:
        return priors
    result = DiskBackedStack.from_iterable(priors)
    for (keyframe, mask), depth in zip(motion_masks.items(), predictions, strict=True):
        static = compute_background_mask(resize_mask(mask, depth.shape[::-1]))
        reference = priors[keyframe] * static if static.any() else priors[keyframe]
        result[keyframe] = depth * compute_depth_ratio(depth, reference)
    return result


def filter_dynamic_depth(
    problem: Problem, state: State, priors: Stack, depth: Stack, motion: Stack
) -> tuple[Stack, Stack]:
    """Return each keyframe's depth, and that of the static scene alone. Given depth is unchanged."""
    graph, keyframes = problem.graph, range(len(problem))
    near_motion = (count_within_radius(np.array([mask.any() for mask in motion]), 2) > 0) & ~problem.fixed_depth
    static_depth = DiskBackedStack(np.float32)

    def get_view(keyframe: int) -> GreyView:
        return GreyView.from_frame(graph.views, keyframe, problem.get_camera(state, keyframe))

    def warp_static_depth(keyframe: int, other: int) -> Map:
        static = depth[other] * (compute_background_mask(motion[other]) & ~graph.views.get_mask(other))
        return warp_depth(static, static, get_view(other).camera, get_view(keyframe).camera)[0]

    def estimate_objects(keyframe: int) -> Map:
        if not near_motion[keyframe]:
            static_depth[keyframe] = depth[keyframe]
            return depth[keyframe]
        # Only video shows the same surfaces in consecutive keyframes.
        others = [keyframe + offset for offset in _SOURCE_OFFSETS if graph.is_continuous(keyframe, keyframe + offset)]
        mask, warped = motion[keyframe], [warp_static_depth(keyframe, other) for other in others]
        background = fuse_static_depth(depth[keyframe], mask, warped)
        colour = graph.views.colour[keyframe]
        static_depth[keyframe] = background = transfer_detail(background, depth[keyframe], mask, colour)
        predicted = align_to_background(background, np.exp(snap_to_edges(np.log(priors[keyframe]), colour)), mask)
        placed = place_objects(get_view(keyframe).camera, background, extend_interior_depth(predicted, mask), mask)
        return extend_interior_depth(placed, mask)

    def smooth(object_depth: Stack, keyframe: int) -> Map:
        """Blend towards the mean of both neighbours, which preserves motion at constant velocity."""
        pair = [keyframe - 1, keyframe + 1]
        is_tracked = graph.is_continuous(*pair) and set(pair) <= set(graph.get_flow_neighbours(keyframe))
        if not (near_motion[keyframe] and is_tracked):
            return object_depth[keyframe]
        source, gaps = get_view(keyframe), np.abs(graph.frame_indices[pair] - graph.frame_indices[keyframe])
        confidence, expected = motion[keyframe].astype(np.float32), np.zeros_like(object_depth[keyframe])
        for neighbour, weight in zip(pair, (gaps[::-1] / gaps.sum()).tolist(), strict=True):
            target, flow = get_view(neighbour), graph.get_flows(keyframe, neighbour)[0]
            warped_mask = warp_image(motion[neighbour].view(np.uint8), flow)
            confidence *= compute_flow_confidence(source, target, flow) * warped_mask
            expected += weight * transfer_depth(source.camera, target.camera, flow, object_depth[neighbour])
        return stabilise_depth(object_depth[keyframe], expected, confidence, graph.views.colour[keyframe])

    object_depth = DiskBackedStack.from_iterable(threaded_map(estimate_objects, keyframes))
    for _ in range(_SMOOTHING_PASSES):
        object_depth = DiskBackedStack.from_iterable(threaded_map(partial(smooth, object_depth), keyframes))
    layers = zip(motion, object_depth, static_depth, strict=True)
    composited = (
        np.where(mask, np.minimum(foreground, background), background) for mask, foreground, background in layers
    )
    return DiskBackedStack.from_iterable(composited), static_depth
