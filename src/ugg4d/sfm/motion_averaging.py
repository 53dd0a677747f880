"""Motion averaging: solve for rotations, depth scales and positions from all relative poses at once.

Depth priors give each translation a length, so all three problems are linear, even for collinear motion or pure
rotation.
"""

from collections.abc import Mapping

import numpy as np

from ugg4d.geometry.poses import Rotations, make_poses, project_to_rotation, to_rotation_matrix, to_rotation_vector
from ugg4d.matching.graphs import find_spanning_tree
from ugg4d.matching.view_graph import ImagePair
from ugg4d.runtime.array_types import Flags, Indices, Poses, Series
from ugg4d.sfm.relative_pose import RelativeMotion

_ITERATIONS = 4
_MAX_DENSE_CAMERAS = 300


def average_motions(motions: Mapping[ImagePair, RelativeMotion], fixed_depth: Flags) -> tuple[Poses, Series]:
    """Return the poses of a connected graph, and the log scale factor for each keyframe's depth."""
    pairs, count = np.array(list(motions)), len(fixed_depth)
    poses = np.array([motion.pose for motion in motions.values()])
    tolerances = np.array([motion.tolerance for motion in motions.values()])
    only_first = np.arange(count) == 0
    first, second = pairs.T

    rotations = _chain_rotations(pairs, poses[:, :3, :3], tolerances[:, 0], count)
    for _ in range(_ITERATIONS):
        expected = rotations[first] @ poses[:, :3, :3].swapaxes(1, 2)
        errors = np.array(list(map(to_rotation_vector, expected @ rotations[second].swapaxes(1, 2))))
        updates = _integrate_differences(pairs, errors, tolerances[:, 0], only_first)
        rotations = np.array(list(map(to_rotation_matrix, updates))) @ rotations

    scale_changes = np.array([[motion.log_scale] for motion in motions.values()])
    anchored = fixed_depth if fixed_depth.any() else only_first
    log_scales = _integrate_differences(pairs, scale_changes, tolerances[:, 2], anchored)[:, 0]
    if not fixed_depth.any():
        log_scales -= log_scales.mean()

    scales = np.exp(log_scales[first])
    baselines = -(rotations[second] @ poses[:, :3, 3:])[..., 0] * scales[:, None]
    positions = _integrate_differences(pairs, baselines, tolerances[:, 1] * scales, only_first)
    return make_poses(rotations, positions), log_scales


def _chain_rotations(pairs: np.ndarray, relative_rotations: Rotations, tolerances: np.ndarray, count: int) -> Rotations:
    """Compose `relative_rotations` along the spanning tree with the smallest `tolerances`."""
    by_pair = dict(zip(map(tuple, pairs.tolist()), relative_rotations, strict=True))
    rotations = np.tile(np.eye(3), (count, 1, 1))
    for keyframe, parent in find_spanning_tree(pairs, tolerances, 0).items():
        relative = by_pair[parent, keyframe].T if parent < keyframe else by_pair[keyframe, parent]
        rotations[keyframe] = rotations[parent] @ relative
    # Rounding errors accumulate along a long path, and bundle adjustment diverges in scale unless R R^T = I.
    return project_to_rotation(rotations)


def _integrate_differences(
    pairs: np.ndarray, differences: np.ndarray, tolerances: np.ndarray, anchored: Flags
) -> np.ndarray:
    """Return [K,D] values, 0 where `anchored`, that fit the `differences` of `pairs` by reweighted least squares."""
    values, (first, second), free = np.zeros((len(anchored), differences.shape[1])), pairs.T, ~anchored
    indices = np.concatenate([first, second] * 2), np.concatenate([first, second, second, first])
    weights = 1 / tolerances**2
    for _ in range(_ITERATIONS * free.any()):
        right_side = np.zeros_like(values)
        np.add.at(right_side, pairs.T, np.multiply.outer([-1, 1], weights[:, None] * differences))
        values[free] = _solve_free_block(np.outer([1, 1, -1, -1], weights).ravel(), indices, free, right_side[free])
        weights = 1 / (tolerances**2 + np.square(values[second] - values[first] - differences).sum(1))
    return values


def _solve_free_block(
    entries: np.ndarray, indices: tuple[Indices, Indices], free: Flags, right_side: np.ndarray
) -> np.ndarray:
    """Solve with the `free` rows and columns of the matrix that sums `entries` at `indices`."""
    if len(free) <= _MAX_DENSE_CAMERAS:
        matrix = np.zeros((len(free),) * 2)
        np.add.at(matrix, indices, entries)
        return np.linalg.solve(matrix[free][:, free], right_side)
    from scipy.sparse import csc_array  # importing SciPy takes longer than a short clip's solve
    from scipy.sparse.linalg import splu

    return splu(csc_array((entries, indices), (len(free),) * 2)[free][:, free]).solve(right_side)
