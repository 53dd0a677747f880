"""Plan the poses and intrinsics of a generated clip."""

import numpy as np

from ugg4d.findings import Finding
from ugg4d.generation.input_geometry import InputGeometry
from ugg4d.geometry.camera_paths import (
    DepthRange,
    compute_parallax_angle,
    create_named_path,
    interpolate_intrinsics,
    interpolate_pose_spline,
)
from ugg4d.geometry.projection import compute_median_depth, make_intrinsics
from ugg4d.observation import Observation
from ugg4d.options import GenerateOptions
from ugg4d.runtime.array_types import Intrinsics, Map, Poses

_DEFAULT_FOCAL = 0.8
"""As a fraction of the image's long side."""
_MIN_PARALLAX = 0.005
"""In radians: a few pixels at a normal field of view."""


def plan_cameras(
    observation: Observation, geometry: InputGeometry, options: GenerateOptions, move: str | None
) -> Observation:
    """Return `observation` with every camera filled in, except those that the model must predict."""
    intrinsics = _plan_intrinsics(observation, geometry, options.zoom)
    if move:
        depths = DepthRange.from_depth(geometry.depth[0], intrinsics[0], observation.get_frame_size(0))
        c2w, zoom = create_named_path(move, observation.length, depths, options.amount)
        intrinsics[:, [0, 1], [0, 1]] *= zoom[:, None]
    else:
        c2w = _plan_poses(observation, geometry)
        intrinsics[np.isnan(c2w[:, 0, 0]) & ~observation.has_frame & ~observation.has_intrinsics] = np.nan
    return observation.replace(c2w=c2w, intrinsics=intrinsics)


def check_parallax(observation: Observation, first_depth: Map) -> list[Finding]:
    if (
        observation.has_pose.all()
        and compute_parallax_angle(observation.c2w, compute_median_depth(first_depth)) < _MIN_PARALLAX
    ):
        message = "the path has almost no parallax: lengthen it, or bring the scene nearer with --scene-depth"
        return [Finding("path-without-parallax", message)]
    return []


def _plan_intrinsics(observation: Observation, geometry: InputGeometry, zoom: bool) -> Intrinsics:
    """Interpolate the given or estimated intrinsics linearly over all frames. All NaN if there are none."""
    size, image_frames, given = observation.get_frame_size(0), list(observation.frames), observation.has_intrinsics
    known = np.full_like(observation.intrinsics, np.nan)
    if zoom or not given.any():
        known[list(geometry.depth)] = geometry.intrinsics
        # A single image has no matches that could refine its EXIF focal length.
        if len(image_frames) == 1 and (focal := observation.focal_hints[image_frames[0]]) > 0:
            known[image_frames] = make_intrinsics(focal, size)
    if not image_frames and not given.any() and observation.has_pose.any():
        known[0] = make_intrinsics(_DEFAULT_FOCAL * max(size), size)
    known[given] = observation.intrinsics[given]
    keyframes = np.flatnonzero(~np.isnan(known[:, 0, 0]))
    return (
        interpolate_intrinsics(np.arange(observation.length), keyframes, known[keyframes]) if len(keyframes) else known
    )


def _plan_poses(observation: Observation, geometry: InputGeometry) -> Poses:
    """Interpolate the given and estimated poses if they include both end frames; else return the given poses."""
    c2w, given, image_frames = observation.c2w.copy(), observation.has_pose, list(geometry.depth)
    if not image_frames:
        return c2w
    same_unit = observation.take(image_frames).units == observation.units
    if same_unit and given[image_frames].any() == given.any():
        c2w[image_frames] = np.where(given[image_frames, None, None], c2w[image_frames], geometry.c2w)
    known = ~np.isnan(c2w[:, 0, 0])
    # A depth map without a pose implies a camera path that only the model can infer.
    if not known[[0, *image_frames, *observation.depth, -1]].all():
        return observation.c2w
    return interpolate_pose_spline(np.arange(observation.length), np.flatnonzero(known), c2w[known])
