"""Localise a frame between two keyframes against their adjusted points."""

from typing import NamedTuple

import numpy as np

from ugg4d.geometry.camera import Camera
from ugg4d.geometry.poses import compute_relative_pose, compute_se3_exp, invert_poses
from ugg4d.matching.matches import Matches
from ugg4d.runtime.array_types import Indices
from ugg4d.sfm.bundle.residuals import EDGE_TERMS, PRIOR_STRENGTH, TARGET_FOCAL, TOLERANCE, linearise
from ugg4d.sfm.bundle.schur import EDGE_DAMPING
from ugg4d.sfm.reconstruction import Reconstruction
from ugg4d.sfm.rolling_shutter import Shutter

_LANDMARK_COUNT = 700
_TARGET_CENTRE = slice(TARGET_FOCAL + 1, TARGET_FOCAL + 3)
_MIN_OBSERVATIONS = 20
_SIGMA_SCALES = (60, 20, 6, 2, 1, 1)
_PRIOR_INFORMATION = 10.0  # of the predicted log inverse depth


class LandmarkMatches(NamedTuple):
    """The matches in another frame of some of a keyframe's points."""

    keyframe: int
    point_indices: Indices
    matches: Matches


def select_landmarks(reconstruction: Reconstruction, keyframe: int) -> Indices:
    """Return the indices of static points: the one with most depth information in each group of neighbours."""
    static, information = reconstruction.problem.static, reconstruction.solution.information[keyframe]
    candidates = np.arange(len(information))
    if static is not None and static[keyframe].any():
        candidates = candidates[static[keyframe]]
    group_size = max(len(candidates) // _LANDMARK_COUNT, 1)
    groups = candidates[: len(candidates) // group_size * group_size].reshape(-1, group_size)
    return groups[np.arange(len(groups)), information[groups].argmax(1)]


def get_free_parameters(reconstruction: Reconstruction, fixed_pose: bool, fixed_intrinsics: bool) -> np.ndarray:
    """Return the mask of an edge's unknowns that `localise_frame` may change."""
    free = np.zeros(EDGE_TERMS, bool)
    free[:3] = not (fixed_pose or reconstruction.problem.rotation_only)
    free[3:6] = not (fixed_pose or reconstruction.is_stationary)
    free[TARGET_FOCAL] = reconstruction.problem.intrinsics_model.zoom and not (
        fixed_intrinsics or reconstruction.is_stationary
    )
    free[_TARGET_CENTRE] = reconstruction.problem.intrinsics_model.reframed and not (
        fixed_intrinsics or reconstruction.is_stationary
    )
    return free


def localise_frame(
    reconstruction: Reconstruction,
    observations: list[LandmarkMatches],
    camera: Camera,
    shutter: Shutter,
    free: np.ndarray,
) -> Camera:
    """Refine the `free` parameters of `camera` by Gauss-Newton, marginalising the landmarks' uncertain depths."""
    state, c2w, intrinsics = reconstruction.state, camera.c2w, camera.intrinsics.copy()
    terms = []
    for observation in observations:
        keyframe, indices, matches = observation.keyframe, observation.point_indices, observation.matches
        edges = reconstruction.problem.build_edges(state, keyframe, [keyframe], matches.source, matches.rows[None])
        sigma = np.sqrt(PRIOR_STRENGTH / (reconstruction.solution.information[keyframe][indices] + _PRIOR_INFORMATION))
        terms.append((state.c2w[keyframe], edges, state.log_inverse_depth[keyframe][indices], sigma))
    for sigma_scale in _SIGMA_SCALES:
        hessian, gradient = EDGE_DAMPING + 0.01 * np.eye(EDGE_TERMS), np.zeros(EDGE_TERMS)
        for source_c2w, edges, depths, sigma in terms:
            edges.source_to_targets[0], edges.shutters[1] = compute_relative_pose(source_c2w, c2w), shutter
            edges.optics[1, :4] = intrinsics[(0, 1, 0, 1), (0, 1, 2, 2)]
            equations = linearise(edges, depths, depths, sigma, sigma_scale * TOLERANCE, 0)
            hessian, gradient = hessian + equations.hessian, gradient + equations.gradient
        step = np.zeros(EDGE_TERMS)
        step[free] = -np.linalg.solve(hessian[free][:, free], gradient[free])
        c2w = c2w @ invert_poses(compute_se3_exp(step[:6]))
        intrinsics[:2, :2] *= np.exp(step[TARGET_FOCAL].clip(-0.1, 0.1))
        intrinsics[:2, 2] += step[_TARGET_CENTRE]
    return Camera(c2w, intrinsics, camera.size)


def compute_reprojection_error(
    reconstruction: Reconstruction, observations: list[LandmarkMatches], camera: Camera
) -> float:
    """Return the landmarks' median reprojection error in `camera`, or NaN for fewer than `_MIN_OBSERVATIONS`."""
    problem, state, errors = reconstruction.problem, reconstruction.state, [np.empty(0)]
    for observation in observations:
        keyframe, valid = observation.keyframe, observation.matches.valid
        matched = observation.matches[valid]
        depth = np.exp(-state.log_inverse_depth[keyframe][observation.point_indices[valid]])
        world_points = problem.get_camera(state, keyframe).unproject(matched.source, depth)
        (x, y), (a, b, c) = (camera.project(world_points)[0] - matched.target).T, matched.whiteners.T
        errors.append(np.hypot(a * x + b * y, c * y) / np.sqrt((a * a + b * b + c * c) / 2))
    all_errors = np.concatenate(errors)
    return float(np.median(all_errors)) if len(all_errors) >= _MIN_OBSERVATIONS else np.nan
