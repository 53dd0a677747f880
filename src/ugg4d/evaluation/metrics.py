"""The paper's depth and pose metrics, on NumPy arrays."""

import numpy as np

from ugg4d.evaluation.depth_alignment import Values, fit_scale, fit_scale_and_shift
from ugg4d.geometry.alignment import align_points, compute_path_radius
from ugg4d.geometry.poses import compute_angle_between, compute_rotation_angle, invert_poses
from ugg4d.runtime.array_types import Indices, Poses

type Metrics = dict[str, float]

_MIN_DEPTH = 1e-6


def fit_depth(predicted: Values, truth: Values, shift: bool = True) -> tuple[float, float]:
    """Fit (scale, shift) on the valid pixels, those where `predicted` > 0."""
    valid = predicted > 0
    if not valid.all():
        predicted, truth = predicted[valid], truth[valid]
    if not len(predicted):
        return 1.0, 0.0
    return fit_scale_and_shift(predicted, truth) if shift else (fit_scale(predicted, truth), 0.0)


def apply_fit(predicted: np.ndarray, scale: float, shift: float, max_depth: float = np.inf) -> np.ndarray:
    """Apply the alignment and clamp at `max_depth`. Invalid pixels get _MIN_DEPTH, so that they count as errors."""
    return np.clip((scale * predicted + shift) * (predicted > 0), _MIN_DEPTH, max_depth)


def compute_depth_errors(aligned: Values, truth: Values) -> Metrics:
    error = np.abs(aligned - truth)
    delta = np.count_nonzero((aligned < 1.25 * truth) & (truth < 1.25 * aligned)) / len(truth)
    return {"absrel": float((error / truth).mean(dtype=float)), "rmse": _compute_rms(error), "delta": delta}


def align_trajectory(c2w: Poses, truth: Poses) -> Poses:
    return align_points(c2w[:, :3, 3], truth[:, :3, 3]).transform_poses(c2w)


def compute_trajectory_errors(c2w: Poses, truth: Poses) -> Metrics:
    """Compute ATE and RPE after Sim(3) alignment, in the units of `truth`. `ate_percent` is of its RMS radius."""
    aligned = align_trajectory(c2w, truth)
    steps, true_steps = (invert_poses(poses[:-1]) @ poses[1:] for poses in (aligned, truth))
    step_errors = invert_poses(true_steps) @ steps
    ate = _compute_rms(np.linalg.norm(aligned[:, :3, 3] - truth[:, :3, 3], axis=1))
    return {
        "ate": ate,
        "ate_percent": 100 * ate / max(compute_path_radius(truth), 1e-300),
        "rpe_t": _compute_rms(np.linalg.norm(step_errors[:, :3, 3], axis=1)),
        "rpe_r": _compute_rms(compute_rotation_angle(step_errors[:, :3, :3])),
    }


def compute_two_view_errors(c2w: Poses, truth: Poses) -> Metrics:
    """Compute the relative pose errors from the first to the last camera, in degrees. A reversed translation is 180."""
    direction_error, rotation_error = _compute_pair_errors(c2w, truth, 0, -1)
    return {"tae": float(direction_error), "rpe_r": float(rotation_error)}


def compute_all_pair_errors(c2w: Poses, truth: Poses) -> Metrics:
    """Compute the pose AUC at 30, 15 and 5 degrees, in percent, and the median rotation error over all pairs.

    A pair's error is the larger of its rotation and direction errors, or 180 if one of its cameras is missing.
    """
    first, second = np.triu_indices(len(truth), 1)
    direction_error, rotation_error = _compute_pair_errors(c2w, truth, first, second)
    has_baseline = (truth[first, :3, 3] != truth[second, :3, 3]).any(1)
    rotation_error = np.nan_to_num(rotation_error, nan=180)
    errors = np.maximum(direction_error * has_baseline, rotation_error)
    areas = {f"auc{limit}": 100 * float((1 - errors / limit).clip(min=0).mean()) for limit in (30, 15, 5)}
    return areas | {"rpe_r": float(np.median(rotation_error))}


def _compute_pair_errors(
    c2w: Poses, truth: Poses, first: int | Indices, second: int | Indices
) -> tuple[np.ndarray, np.ndarray]:
    """Return the translation direction error and rotation error of the relative poses from `first` to `second`."""
    estimated, reference = (invert_poses(poses[first]) @ poses[second] for poses in (c2w, truth))
    rotation_error = compute_rotation_angle((invert_poses(reference) @ estimated)[..., :3, :3])
    return compute_angle_between(estimated[..., :3, 3], reference[..., :3, 3]), rotation_error


def _compute_rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.square(values).mean(dtype=float)))
