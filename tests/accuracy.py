"""Errors of a reconstruction against a procedural clip's ground truth."""

import numpy as np

from ugg4d.evaluation.metrics import align_trajectory
from ugg4d.geometry.alignment import compute_path_radius


def compute_ate_percent(c2w, truth):
    errors = align_trajectory(c2w, truth)[:, :3, 3] - truth[:, :3, 3]
    return 100 * np.sqrt(np.square(errors).sum(-1).mean()) / compute_path_radius(truth)


def compute_depth_error(depth, truth, scale=None):
    """Return each pixel's relative error after applying `scale`, by default the median ratio to `truth`."""
    depth = np.asarray(depth)
    return np.abs((np.median(truth / depth) if scale is None else scale) * depth / truth - 1)


def compute_focal_error(scene, clip):
    return np.abs(scene.intrinsics[:, 0, 0] / clip.intrinsics[:, 0, 0] - 1).max()
