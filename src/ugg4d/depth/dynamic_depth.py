"""Depth in frames with moving objects: the background comes from other frames, and objects are scaled to it."""

from collections.abc import Sequence

import cv2
import numpy as np

from ugg4d.depth.propagation import GreyView, propagate_depth
from ugg4d.geometry.alignment import compute_depth_ratio
from ugg4d.imaging.filters import blur_edge_aware, compute_edge_distances, interpolate_edge_aware
from ugg4d.imaging.morphology import compute_distance_to, dilate_mask, interpolate_push_pull
from ugg4d.matching.optical_flow import warp_image
from ugg4d.runtime.array_types import Image, Map, Mask
from ugg4d.segmentation.motion_cues import FlowNeighbour

_BORDER = 3  # pixels around an outline, where predicted depth mixes object and background
_DETAIL_RADIUS = 10  # pixels
_OUTLIER_SCALE = 0.4  # in log depth; a larger change is more likely a flow error than flicker


def compute_background_mask(mask: Mask) -> Mask:
    """Return the pixels far enough from `mask` that its objects do not affect their depth."""
    return ~dilate_mask(mask, _BORDER)


def extend_interior_depth(depth: Map, mask: Mask) -> Map:
    """Extrapolate the depth of the interior of `mask` over its border and beyond."""
    return _inpaint_depth(depth, ~dilate_mask(~mask, _BORDER - 1) + 0.01 * mask) if mask.any() else depth


def fuse_static_depth(depth: Map, motion_mask: Mask, others: Sequence[Map]) -> Map:
    """Return the per-pixel median of the background of `depth` and of `others`, in which 0 means unobserved."""
    layers = np.sort([depth * compute_background_mask(motion_mask), *others], axis=0)
    count = (layers > 0).sum(0)
    middle = len(layers) - np.stack([count // 2 + 1, (count + 1) // 2]).clip(1, len(layers))
    return _inpaint_depth(np.take_along_axis(layers, middle, 0).mean(0), count > 0) if count.any() else depth


def transfer_detail(static_depth: Map, predicted_depth: Map, motion_mask: Mask, colour: Image) -> Map:
    """Give `static_depth`, which the median of several views has blurred, the outlines of `predicted_depth`."""
    weight = ((compute_distance_to(motion_mask) - _BORDER) / _BORDER).clip(0, 1)
    log_ratio, distances = (
        np.log(static_depth / predicted_depth),
        compute_edge_distances(colour, np.log(predicted_depth)),
    )
    correction, _ = interpolate_edge_aware(log_ratio, weight, distances, _DETAIL_RADIUS, 1e-3)
    return static_depth * np.exp(weight * (correction - log_ratio))


def align_to_background(static_depth: Map, predicted_depth: Map, motion_mask: Mask) -> Map:
    """Scale `predicted_depth` to `static_depth` by their median ratio outside `motion_mask`."""
    static = compute_background_mask(motion_mask)
    return predicted_depth * np.float32(
        compute_depth_ratio(predicted_depth, static_depth * static) if static.any() else 1
    )


def stabilise_depth(depth: Map, expected: Map, flow_confidence: Map, colour: Image) -> Map:
    """Move the low frequencies of `depth` half way to `expected`, weighted by `flow_confidence`."""
    change = np.log(expected / depth)
    weight = flow_confidence / (1 + np.square(change / _OUTLIER_SCALE))
    distances = compute_edge_distances(np.zeros_like(colour), np.log(depth))
    total, weight = cv2.split(blur_edge_aware(np.dstack([change * weight, weight]), distances, 12))
    return depth * np.exp(total / (weight + 0.05) / 2)


def propagate_objects(
    view: GreyView,
    static_depth: Map,
    motion_mask: Mask,
    neighbours: Sequence[FlowNeighbour],
    depths: np.ndarray,
    masks: np.ndarray,
    weights: Sequence[float],
) -> Map:
    """Return the depth of a frame between two `neighbours`. `static_depth` is 0 where unobserved."""
    static_depth = _inpaint_depth(static_depth, static_depth > 0) if static_depth.any() else depths[0]
    others, flows = [neighbour.view for neighbour in neighbours], [neighbour.forward for neighbour in neighbours]
    depth_weights = [
        (warp_image(mask.astype(np.float32), flow) + 0.05) * weight
        for mask, flow, weight in zip(masks, flows, weights, strict=True)
    ]
    object_depth = propagate_depth(view, others, flows, map(extend_interior_depth, depths, masks), depth_weights)
    return np.where(motion_mask, np.minimum(object_depth, static_depth), static_depth)


def _inpaint_depth(depth: Map, weight: Map | Mask) -> Map:
    return np.exp(interpolate_push_pull(np.log(np.maximum(depth, 1e-9)), weight))
