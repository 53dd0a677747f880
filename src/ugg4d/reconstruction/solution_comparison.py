"""Comparison of a shot's first solution with the one computed after masking its dominant moving object."""

import numpy as np

from ugg4d.geometry.poses import compute_angle_between, compute_relative_pose, compute_rotation_angle, interpolate_poses
from ugg4d.matching.view_graph import ImagePair
from ugg4d.reconstruction.shot import Shot
from ugg4d.runtime.subsampling import find_nearest_indices, sample_uniform_indices
from ugg4d.segmentation.dominant_motion import DominantMotionConfig, MotionKind
from ugg4d.sfm.inliers import find_pair_inliers
from ugg4d.sfm.reconstruction import Reconstruction

_MIN_ROTATION_CHANGE, _MIN_DIRECTION_CHANGE = 0.5, 25.0  # degrees
_GROSS_ROTATION_CHANGE, _GROSS_TRANSLATION_CHANGE = 2.0, 0.05  # degrees, and scene depths
_MIN_BASELINE = 0.01  # scene depths; the direction of a shorter translation is noise
_MIN_WIDE_ANGLE, _MIN_ORBIT_ANGLE = 10.0, 40.0  # degrees


def is_improvement(kind: MotionKind, original: Shot, shots: list[Shot], config: DominantMotionConfig) -> bool:
    """Whether the largest of `shots` is rigid and has another path than `original`: for a turntable, an orbit."""
    largest = max(shots, key=lambda shot: len(shot.frame_indices))
    before, after = original.reconstruction, largest.reconstruction
    if before is None or after is None or len(largest.frame_indices) < 0.8 * len(original.frame_indices):
        return False
    pairs = [pair for pair, edge in after.problem.graph.edges.items() if edge.flows is not None and edge.forward.count]
    ratios = [_compute_inlier_ratio(after, pairs[index]) for index in sample_uniform_indices(len(pairs), 16)]
    if not ratios or np.median(ratios) < config.min_inlier_ratio:
        return False
    if kind == "turntable":
        return _is_orbit(after, config.min_inlier_ratio)
    positions = find_nearest_indices(original.input_indices, largest.frames.input_indices[largest.prior.frame_indices])
    old_c2w = interpolate_poses(original.frame_indices[positions], original.prior.frame_indices, before.state.c2w)
    old, new = (compute_relative_pose(c2w[:-1], c2w[1:]) for c2w in (old_c2w, after.state.c2w))
    rotation_changes = compute_rotation_angle(old[:, :3, :3].swapaxes(1, 2) @ new[:, :3, :3])
    has_baseline = np.linalg.norm([old[:, :3, 3], new[:, :3, 3]], axis=-1).max(0) > _MIN_BASELINE
    redirected = has_baseline & (compute_angle_between(old[:, :3, 3], new[:, :3, 3]) > _MIN_DIRECTION_CHANGE)
    differs = (rotation_changes > _MIN_ROTATION_CHANGE) | redirected
    if kind == "followed":
        return bool(differs.mean() > 0.5)
    # Masking an object makes its depth less accurate, which only a gross error in the path justifies.
    jumps = np.linalg.norm(old[:, :3, 3] - new[:, :3, 3], axis=1) > _GROSS_TRANSLATION_CHANGE
    return bool(((rotation_changes > _GROSS_ROTATION_CHANGE) | (differs & jumps)).any())


def _compute_inlier_ratio(reconstruction: Reconstruction, pair: ImagePair) -> float:
    inlier_mask = find_pair_inliers(reconstruction.problem, reconstruction.state, *pair)[2]
    return inlier_mask.sum() / max(len(inlier_mask), 1)


def _is_orbit(reconstruction: Reconstruction, min_inlier_ratio: float) -> bool:
    """Any object looks rigid between consecutive frames, so the wide-baseline pairs must fit as well."""
    axes, rigid_keyframes = reconstruction.state.c2w[:, :3, 2], set[int]()
    for pair, edge in reconstruction.problem.graph.edges.items():
        is_wide = edge.feature_match_count and compute_angle_between(*axes[list(pair)]) > _MIN_WIDE_ANGLE
        if is_wide and _compute_inlier_ratio(reconstruction, pair) > min_inlier_ratio:
            rigid_keyframes.update(pair)
    return len(rigid_keyframes) > len(axes) / 2 and bool(compute_angle_between(axes, axes[0]).max() > _MIN_ORBIT_ANGLE)
