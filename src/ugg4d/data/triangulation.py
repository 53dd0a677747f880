"""The median scene depth in the poses' unit, for clips without depth maps."""

import numpy as np

from ugg4d.data.clip import Clip
from ugg4d.geometry.camera import Camera
from ugg4d.geometry.projection import fill_depth_holes, make_pixel_centres, project_points
from ugg4d.matching.flow_estimators import DisEstimator
from ugg4d.matching.optical_flow import compose_flows, compute_round_trip_error
from ugg4d.matching.pair_flows import PairFlows
from ugg4d.runtime.array_types import Flow, Map, Mask, Pixels, Points

_FLOW_AREA = 224 * 168
_TOLERANCE = 1.0
"""The maximum forward-backward error and epipolar distance of an inlier, in pixels."""
_MIN_PARALLAX, _TARGET_PARALLAX = 1.5, 4.0
"""Median parallax, in pixels."""
_MIN_INLIER_FRACTION = 0.5
"""Fewer inliers give no reliable median."""
_SKY_RATIO = 20
"""Depth beyond this multiple of the lower quartile is sky, which ground-truth depth excludes too."""


def triangulate_median_depth(clip: Clip) -> float | None:
    """Return the first frame's median depth; None if the parallax is too small while most of it is tracked.

    Dense flow is used because feature points concentrate in distant, textured regions.
    """
    assert clip.c2w is not None and clip.intrinsics is not None
    estimator = DisEstimator()
    estimator.area = _FLOW_AREA
    flows = PairFlows.from_estimator(dict(enumerate(clip.frames)), clip.image_size, estimator)
    posed = zip(clip.c2w, clip.intrinsics, strict=True)
    cameras = [Camera(*camera, clip.image_size).resize(flows.size) for camera in posed]
    forward = backward = np.zeros((*flows.size[::-1], 2), np.float32)
    depth, max_parallax = None, _MIN_PARALLAX
    for frame_index in range(1, len(clip)):
        [(forward_step, backward_step)] = flows.get_bidirectional_flows([(frame_index - 1, frame_index)])
        forward, backward = compose_flows(forward, forward_step), compose_flows(backward_step, backward)
        inverse_depth, parallax, residual = _triangulate_flow(forward, cameras[0], cameras[frame_index])
        inlier_mask = np.maximum(compute_round_trip_error(forward, backward), residual) < _TOLERANCE
        if inlier_mask.mean() < _MIN_INLIER_FRACTION:
            break
        if (median_parallax := float(np.median(parallax[inlier_mask]))) > max_parallax:
            depth, max_parallax = _compute_median_depth(inverse_depth, inlier_mask), median_parallax
        if max_parallax > _TARGET_PARALLAX:
            break
    return depth


def compute_epipolar_rays(pixels: Pixels, source: Camera, target: Camera) -> tuple[Points, Points]:
    """Return (at_infinity, epipole): `pixels` map to `at_infinity + epipole / depth` in `target`, homogeneously."""
    transfer = source.compute_transfer_matrix(target)
    return pixels @ transfer[:, :2].T + transfer[:, 2], transfer[:, 3]


def triangulate_inverse_depth(matches: Pixels, at_infinity: Points, epipole: Points) -> np.ndarray:
    """Return the non-negative inverse depth that reprojects each source pixel closest to its match."""
    disparity = matches * at_infinity[..., 2:] - at_infinity[..., :2]
    direction = epipole[:2] - matches * epipole[2]
    return ((disparity * direction).sum(-1) / (np.square(direction).sum(-1) + 1e-20)).clip(min=0)


def _triangulate_flow(flow: Flow, source: Camera, target: Camera) -> tuple[Map, Map, Map]:
    """Return each pixel's inverse depth, parallax and reprojection residual, the last two in pixels."""
    pixels = make_pixel_centres(source.size)
    at_infinity, epipole = compute_epipolar_rays(pixels, source, target)
    inverse_depth = triangulate_inverse_depth(pixels + flow, at_infinity, epipole)
    reprojected = project_points(at_infinity + inverse_depth[..., None] * epipole, np.eye(3))
    parallax = np.linalg.norm(reprojected - project_points(at_infinity, np.eye(3)), axis=-1)
    return inverse_depth, parallax, np.linalg.norm(reprojected - pixels - flow, axis=-1)


def _compute_median_depth(inverse_depth: Map, inlier_mask: Mask) -> float:
    """Outliers, such as ground that left the frame, are first inpainted from their neighbours."""
    filled = fill_depth_holes(inlier_mask * inverse_depth.clip(1e-12))
    return 1 / float(np.median(filled[filled * _SKY_RATIO > np.quantile(filled, 0.75)]))
