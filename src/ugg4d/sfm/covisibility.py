"""Select the keyframe pairs for guided matching and predict their flow, from approximate cameras."""

import numpy as np

from ugg4d.geometry.division_model import compute_distorted_flow
from ugg4d.geometry.poses import compute_relative_pose
from ugg4d.geometry.projection import compute_pixel_rays, project_points
from ugg4d.runtime.array_types import Flow, Map
from ugg4d.sfm.bundle.problem import Problem, State

_NEIGHBOUR_OFFSETS = (1, 2, 4)
_MAX_OFFSET = 40
_MIN_OVERLAP, _MIN_WIDE_BASELINE_OVERLAP = 0.15, 0.45
_MAX_LOOP_TARGETS = 4


def find_covisible_keyframes(problem: Problem, state: State, keyframe: int) -> list[int]:
    """Return the near neighbours, the furthest keyframe on each side with a wide overlap, and loop closures."""
    window = np.arange(max(keyframe - _MAX_OFFSET, 0), min(keyframe + _MAX_OFFSET + 1, len(problem)))
    offsets, overlap = window - keyframe, compute_overlap(problem, state, keyframe, window)
    chosen = np.isin(abs(offsets), _NEIGHBOUR_OFFSETS) & (overlap > _MIN_OVERLAP)
    for direction in (1, -1):
        wide = np.flatnonzero((direction * offsets > max(_NEIGHBOUR_OFFSETS)) & (overlap > _MIN_WIDE_BASELINE_OVERLAP))
        if len(wide):
            chosen[wide[::direction][-1]] = True
    targets = {*window[chosen].tolist(), *problem.graph.get_flow_neighbours(keyframe)}

    neighbours, packed = range(max(keyframe - 2, 0), min(keyframe + 3, len(problem))), problem.packed_matches
    linked = {other + neighbour - keyframe for neighbour in neighbours for other in packed[neighbour].targets.tolist()}
    others = np.array([other for other in linked - targets - {keyframe} if 0 <= other < len(problem)], int)
    others = others[(abs(others - keyframe) > max(_NEIGHBOUR_OFFSETS)) | np.isin(others, packed[keyframe].targets)]
    overlap = compute_overlap(problem, state, keyframe, others)
    best = np.argsort(-overlap)[:_MAX_LOOP_TARGETS]
    return sorted(targets | set(others[best][overlap[best] > _MIN_OVERLAP].tolist()))


def compute_overlap(problem: Problem, state: State, keyframe: int, others: np.ndarray) -> np.ndarray:
    """Return the fraction of the points of `keyframe` that each of `others` sees at a similar angle and scale."""
    subsample = slice(None, None, 13)
    rays = compute_pixel_rays(problem.graph.points[keyframe][subsample], state.intrinsics[keyframe])
    poses = compute_relative_pose(state.c2w[keyframe], state.c2w[others])
    rotated = rays * np.exp(-state.log_inverse_depth[keyframe][subsample, None]) @ poses[:, :3, :3].swapaxes(1, 2)
    transformed = rotated + poses[:, None, :3, 3]
    pixels = project_points(transformed @ state.intrinsics[others].swapaxes(1, 2), np.eye(3))
    # A patch cannot be matched across a large change of scale or viewing angle.
    target_range, source_range = np.linalg.norm(transformed, axis=-1), np.linalg.norm(rotated, axis=-1)
    magnification = state.intrinsics[others, :1, 0] / state.intrinsics[keyframe, 0, 0] * source_range / target_range
    matchable = (transformed * rotated).sum(-1) > 0.85 * target_range * source_range
    matchable &= abs(np.log(magnification)) < 0.6
    return (((pixels > 0) & (pixels < problem.graph.views.sizes[others, None])).all(-1) & matchable).mean(1)


def predict_flow(problem: Problem, state: State, keyframe: int, target: int, depth: Map) -> Flow:
    """`depth` and the flow are at map size."""
    views = problem.graph.views
    source, other = (problem.get_camera(state, index).resize(views.get_map_size(index)) for index in (keyframe, target))
    coefficients = state.distortion[[keyframe, target]] * problem.intrinsics_model.distorted
    return compute_distorted_flow(source, other, depth, *coefficients)
