"""Degenerate configurations: a static camera, pure rotation, too few matches, an unobservable focal length."""

from dataclasses import replace

import numpy as np

from ugg4d.findings import Finding
from ugg4d.geometry.poses import compute_relative_pose, compute_rotation_angle, make_poses
from ugg4d.options import LensModel
from ugg4d.runtime.subsampling import sample_uniform_indices
from ugg4d.sfm.bundle.adjust import COARSE_SCHEDULE, adjust_bundle
from ugg4d.sfm.bundle.problem import Problem, Solution, State
from ugg4d.sfm.intrinsics_selection import select_intrinsics_model
from ugg4d.sfm.reconstruction import MIN_FOCAL_INFORMATION, Reconstruction

_MIN_KEYFRAME_MATCHES = 30
_MAX_STATIC_PIXELS = 0.4
_MAX_STATIC_COST_RATIO = 1.02  # rotations that lower the cost by less than this are noise
_BORDER_FRACTION = 0.2  # of the image, on each side
_MAX_NOISE_BASELINE = 0.15  # in median depths; a longer baseline cannot be noise


def select_motion_model(mapped: Reconstruction, lens_model: LensModel = "auto") -> tuple[Reconstruction, list[Finding]]:
    """Select the simplest motion model that fits: general, rotation only or static. The initial state competes too."""
    problem, solution, start = mapped.problem, mapped.solution, mapped.initial_state
    unmatched_count, findings = int((solution.match_counts < _MIN_KEYFRAME_MATCHES).sum()), []
    if unmatched_count and not problem.fixed_pose.all():
        where = "" if unmatched_count == len(problem) else f" in {unmatched_count} of {len(problem)} keyframes"
        message = f"too little texture or overlap to match{where}: those cameras are the model's prediction"
        findings.append(Finding("too-few-matches", f"{message}; add views in between, or give --cameras"))

    unrefined, is_stationary = adjust_bundle(problem, start, (), 0).solution, False
    if unmatched_count == len(problem) or unrefined.match_cost < solution.match_cost:
        solution = unrefined
    if unmatched_count < len(problem) and (rotational := _try_rotation_only(problem, solution, start, lens_model)):
        problem, solution = rotational
        c2w = solution.state.c2w[[0] * len(problem)]
        state = replace(solution.state, c2w=c2w, intrinsics=start.intrinsics, distortion=start.distortion)
        is_stationary = not problem.fixed_pose.any() and (
            _compute_max_rotation_pixels(solution.state) < _MAX_STATIC_PIXELS
            or adjust_bundle(problem, state, (), 0).solution.mean_cost < _MAX_STATIC_COST_RATIO * solution.mean_cost
        )
        if is_stationary:
            solution = replace(solution, state=state, focal_information=0.0, distortion_information=0.0)
        motion = "does not move" if is_stationary else "only rotates"
        message = f"the camera {motion}, so there is no parallax: depth is the model's prediction"
        findings.append(Finding("no-parallax", f"{message}; to measure it, move the camera sideways"))
    selected = Reconstruction(problem, solution, start, is_stationary=is_stationary)
    if selected.is_focal_unobserved:
        message = "the camera's motion does not constrain the focal length, so it is estimated from appearance"
        findings.append(Finding("focal-unobserved", f"{message}: if you know it, give it with --cameras"))
    return selected, findings


def _try_rotation_only(
    problem: Problem, solution: Solution, start: State, lens_model: LensModel
) -> tuple[Problem, Solution] | None:
    """Return the rotation-only solution if it fits about as well, allowing for its fewer degrees of freedom."""
    state = solution.state
    centres = state.c2w[problem.fixed_pose if problem.fixed_pose.any() else [0], :3, 3]
    positions = state.c2w[:, :3, 3]
    baselines = [
        np.linalg.norm(positions[packed.targets] - positions[keyframe], axis=1).max()
        * np.exp(np.median(state.log_inverse_depth[keyframe]))
        for keyframe, packed in enumerate(problem.packed_matches)
    ]
    if np.ptp(centres, axis=0).max() > 1e-9 or max(baselines) > _MAX_NOISE_BASELINE:
        return None
    source = state if solution.focal_information > MIN_FOCAL_INFORMATION else start  # of the intrinsics
    c2w = make_poses(state.c2w[:, :3, :3], centres[0])
    centred = replace(source, c2w=c2w, log_inverse_depth=start.log_inverse_depth, alignment=0 * start.alignment)
    problem = replace(problem, rotation_only=True)
    system = adjust_bundle(problem, centred, COARSE_SCHEDULE[1:], 5)
    # Free depths absorb most of a rotating lens's distortion, so it may become significant only now.
    problem, system = select_intrinsics_model(problem, system, lens_model, ["distorted"])
    rotational = system.solution
    fits_as_well = rotational.mean_cost < 1.4 * solution.mean_cost + 0.5
    is_selected = fits_as_well or (problem.config.static_border_test and _is_border_static(problem))
    return (problem, rotational) if is_selected else None


def _is_border_static(problem: Problem) -> bool:
    """Return whether all four image borders are static, which implies a static camera.

    The cost cannot show this: a rigid moving object also fits as a near object in front of a distant background.
    """
    static_counts, match_counts = np.zeros((2, 4))
    for keyframe in sample_uniform_indices(len(problem), 16):
        point_indices, rows = problem.packed_matches[keyframe].read_matched()
        points = problem.graph.points[keyframe][point_indices]
        positions = points / problem.graph.views.sizes[keyframe]
        sides = np.hstack([positions < _BORDER_FRACTION, positions > 1 - _BORDER_FRACTION]).astype(float)
        matched = rows[..., 2] > 0
        match_counts += matched.sum(0) @ sides
        displacement = np.linalg.norm(rows[..., :2] - points, axis=-1)
        static_counts += (matched & (displacement < _MAX_STATIC_PIXELS)).sum(0) @ sides
    return bool((static_counts > 0.6 * match_counts).all())


def _compute_max_rotation_pixels(state: State) -> float:
    angles = compute_rotation_angle(compute_relative_pose(state.c2w[0], state.c2w)[:, :3, :3])
    return float(np.radians(angles.max()) * state.intrinsics[0, 0, 0])
