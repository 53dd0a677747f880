"""Estimate a shot's up vector and ground plane, and the levelled axes that they define."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ugg4d.fusion.point_cloud import RgbdFrame, read_rgbd_frame
from ugg4d.fusion.view_selection import embed_views, estimate_scene_depth, sample_farthest_points, sample_strided
from ugg4d.geometry.gravity_alignment import Direction, compute_level_rotation, estimate_up_from_poses, snap_to_axis
from ugg4d.geometry.poses import make_poses, normalise_vectors, transform_points
from ugg4d.registration.gravity import (
    Cue,
    SurfacePatches,
    build_line_cue,
    build_measurement_cue,
    build_orientation_cue,
    build_path_cue,
    build_surface_cue,
    compute_peak_contrast,
    estimate_up,
)
from ugg4d.registration.horizon import refine_up_from_lines
from ugg4d.runtime.array_types import Flags, Float, Pose
from ugg4d.runtime.threads import threaded_map
from ugg4d.scene_data import SceneData

type Plane = Float[np.ndarray, " 4"]
type UpPredictor = Callable[[int], Direction]
"""Maps a frame index to the up vector in its camera frame, predicted from the image's appearance."""

_SURFACE_PIXELS, _LINE_PIXELS = 160 * 120, 400 * 300
_MIN_VIEWS, _MAX_VIEWS = 6, 24
_MAX_TILT = np.radians(25)
_PREDICTION_SIGMA = 3.0
"""Of the predicted up vector, in degrees."""
_TWO_SIGMA_CONTRAST = 2**2 / 2
_TEST_TILT, _MIN_TOTAL_CONTRAST, _MIN_LINE_CONTRAST = 8.0, 3**2 / 2, 0.25
"""Up is certain if a tilt of this many degrees lowers the log-likelihood of all cues, or of the lines, this much."""
_PLANE_TOLERANCE = 0.06
"""The maximum distance of an inlier from the ground plane, as a fraction of the camera's height."""
_MIN_INLIERS, _MIN_INLIER_FRACTION = 12, 0.01
_LOWER_PLANE_DROP, _LOWER_PLANE_INLIER_FRACTION = 0.25, 0.05
"""A plane this many camera heights below the dominant one, with this fraction of its inliers, is a table's floor."""
_MAX_LOWER_FRACTION, _MAX_TERRAIN_SLOPE = 0.02, 0.08
"""A plane is raised if this fraction of the pixels lies that far below it, and further than this slope explains."""
_MIN_TRIANGULATED_CONFIDENCE = 0.5


@dataclass(frozen=True)
class GravityAndGround:
    up: Direction | None = None
    ground: Plane | None = None
    camera_height: float | None = None
    """The median height of the cameras near the observed ground. None also if `ground` is a raised surface."""
    is_up_uncertain: bool = False


def estimate_gravity_and_ground(
    scene: SceneData,
    shot: Sequence[int],
    cues: Sequence[Cue] = (),
    predict_up: UpPredictor | None = None,
    is_depth_predicted: bool = False,
) -> GravityAndGround:
    """Estimate up, the ground plane and the camera height from the trusted frames of `shot` and any extra `cues`."""
    if not (frames := scene.select_trusted(shot)):
        return GravityAndGround()
    c2w, scene_depth = scene.c2w[frames], estimate_scene_depth(scene, frames)
    max_views = min(_MIN_VIEWS + len(frames) // 40, _MAX_VIEWS)
    views = [frames[index] for index in sample_farthest_points(embed_views(scene, frames), 0.05, max_views)]
    surface_views = list(threaded_map(lambda frame: read_rgbd_frame(scene, frame, _SURFACE_PIXELS), views))
    patches = SurfacePatches.from_views(surface_views)
    line_cue = build_line_cue(list(threaded_map(lambda f: read_rgbd_frame(scene, f, _LINE_PIXELS), views[::2])))
    structure_cues = [build_surface_cue(patches), line_cue]
    other_cues = [build_orientation_cue(c2w), build_path_cue(c2w, scene_depth), *cues]
    up = estimate_up(structure_cues, other_cues)
    if (
        up is not None
        and predict_up
        and compute_peak_contrast([*structure_cues, *other_cues], up, _PREDICTION_SIGMA) <= _TWO_SIGMA_CONTRAST
    ):
        end_frames = dict.fromkeys([frames[0], frames[-1]])
        predicted_up = normalise_vectors(np.sum([scene.c2w[i, :3, :3] @ predict_up(i) for i in end_frames], 0))
        # The predictor assumes upright images, so it may refine the estimate but not select the axis.
        if predicted_up @ up > np.cos(_MAX_TILT):
            other_cues.append(build_measurement_cue(predicted_up, _PREDICTION_SIGMA))
            up = estimate_up(structure_cues, other_cues)
    if up is None:
        return GravityAndGround()
    is_weak = (
        compute_peak_contrast([line_cue], up, _TEST_TILT) < _MIN_LINE_CONTRAST
        and compute_peak_contrast([*structure_cues, *other_cues], up, _TEST_TILT) < _MIN_TOTAL_CONTRAST
    )
    line_up = refine_up_from_lines(scene, frames[0], up) if is_depth_predicted or is_weak else None
    estimate = GravityAndGround(up, is_up_uncertain=is_weak) if line_up is None else GravityAndGround(line_up)
    if (fit := _find_lowest_plane(patches, up)) is None:
        return estimate
    (plane, inlier_mask), centres = fit, c2w[:, :3, 3]
    if (drop := _measure_drop_to_floor(plane, surface_views)) is None:
        return replace(estimate, ground=plane)
    if is_depth_predicted and line_up is not None:  # its range is too small, which tilts the plane
        plane = np.append(line_up, -np.median(patches.points[inlier_mask] @ line_up))
    ground, viewpoints = np.append(plane[:3], plane[3] + drop), np.unique(patches.camera_centres[inlier_mask], axis=0)
    # Exclude distant cameras, where the terrain may have a different elevation.
    nearby = np.linalg.norm(centres[:, None] - viewpoints, axis=-1).min(1) <= scene_depth
    return replace(estimate, ground=ground, camera_height=float(np.median(_compute_heights(ground, centres[nearby]))))


def compute_levelling_transform(scene: SceneData, shot: Sequence[int]) -> Pose:
    """Return the transform from a shot's world to levelled axes: y down, and 0 on the ground where the cameras look."""
    c2w, shot_index = scene.c2w[shot], scene.frame_shots[shot[0]]
    up, ground = scene.up[shot_index], scene.ground[shot_index]
    if up is None:
        # A nearly vertical axis of the caller's world frame is more likely to be exact than this estimate.
        up = snap_to_axis(estimate_up_from_poses(c2w), 0 if scene.units == "relative" else 30)
    rotation = compute_level_rotation(c2w, up)
    if ground is None:
        return make_poses(rotation, np.zeros(3))
    look_at = (c2w[:, :3, 3] + estimate_scene_depth(scene, shot) * c2w[:, :3, 2]).mean(0)
    return make_poses(rotation, np.array([0, look_at @ up - _compute_heights(ground, look_at) / (ground[:3] @ up), 0]))


def _find_lowest_plane(patches: SurfacePatches, up: Direction) -> tuple[Plane, Flags] | None:
    """Return the lowest large plane that faces up, and its inlier mask over `patches`."""
    candidates = (patches.normals @ up > np.cos(_MAX_TILT)) & ((patches.camera_centres - patches.points) @ up > 0)
    min_inliers, lowest = max(_MIN_INLIERS, _MIN_INLIER_FRACTION * len(candidates)), None
    while candidates.sum() >= min_inliers:
        plane, inlier_mask = _fit_dominant_plane(patches, candidates, up)
        if inlier_mask.sum() < min_inliers or plane[:3] @ up < np.cos(_MAX_TILT):
            break
        lowest, min_inliers = (plane, inlier_mask), max(min_inliers, _LOWER_PLANE_INLIER_FRACTION * inlier_mask.sum())
        max_heights = -_LOWER_PLANE_DROP * _compute_heights(plane, patches.camera_centres)
        candidates &= ~inlier_mask & (_compute_heights(plane, patches.points) < max_heights)
    return lowest


def _measure_drop_to_floor(plane: Plane, views: Sequence[RgbdFrame]) -> float | None:
    """Return 0, unless the scene continues below `plane`, as beyond a table's edge.

    Then return the distance down to the level at which those points were triangulated, or None if there is none.
    """
    columns = []
    for view in views:
        mask, centre = view.valid_mask & view.motion_free_mask, view.camera.c2w[:3, 3]
        points = transform_points(view.camera.c2w, view.unproject_to_camera(mask))
        heights = np.full(len(points), _compute_heights(plane, centre))
        columns.append([-_compute_heights(plane, points), heights, view.depth[mask], view.confidence[mask]])
    drops, heights, depths, confidence = np.concatenate(columns, 1)
    is_lower = drops > np.maximum(_LOWER_PLANE_DROP * heights, _MAX_TERRAIN_SLOPE * depths)
    if is_lower.mean() < _MAX_LOWER_FRACTION:
        return 0.0
    drop = float(np.median(drops[is_lower]))
    tolerances = _PLANE_TOLERANCE * (heights + drop)
    on_floor = (abs(drops - drop) < tolerances) & (confidence > _MIN_TRIANGULATED_CONFIDENCE)
    is_between = (drops > tolerances) & (drops < drop / 2)  # a slope has many such points, and a step few
    return drop if on_floor.sum() > max(is_lower.sum() / 3, 2 * is_between.sum()) else None


def _fit_dominant_plane(patches: SurfacePatches, candidates: Flags, up: Direction) -> tuple[Plane, Flags]:
    points, normals = patches.points[candidates], patches.normals[candidates]
    centres = patches.camera_centres[candidates]

    def find_inliers(planes: np.ndarray) -> np.ndarray:
        return np.abs(_compute_heights(planes, points)) < _PLANE_TOLERANCE * _compute_heights(planes, centres)

    # Two hypotheses per sampled patch: the horizontal plane through it, and its tangent plane.
    seeds, seed_normals = sample_strided(points, 48), sample_strided(normals, 48)
    seeds, seed_normals = np.tile(seeds, (2, 1)), np.vstack([np.broadcast_to(up, seed_normals.shape), seed_normals])
    planes = np.column_stack([seed_normals, -(seeds * seed_normals).sum(1)])
    plane = planes[find_inliers(planes.T).sum(0).argmax()]
    for _ in range(4):
        if (inliers := find_inliers(plane)).sum() < _MIN_INLIERS:
            break
        # Near points are more accurate. The normals constrain the tilt when the inliers form a narrow strip.
        weights = 1 / np.square(points[inliers] - centres[inliers]).sum(1)
        centre = np.average(points[inliers], 0, weights)
        scatter = np.cov(points[inliers].T, aweights=weights, bias=True)
        normal_scatter = normals[inliers].T @ normals[inliers] / inliers.sum()
        normal = np.linalg.eigh(scatter - 0.02 * np.trace(scatter) * normal_scatter)[1][:, 0]
        plane = np.append(normal, -normal @ centre) * np.sign(normal @ up)
    inlier_mask = np.zeros_like(candidates)
    inlier_mask[candidates] = find_inliers(plane)
    return plane, inlier_mask


def _compute_heights(planes: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the signed distances of `points` above one plane [4] or several [4,P]."""
    return points @ planes[:3] + planes[3]
