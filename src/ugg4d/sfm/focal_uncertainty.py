"""Propagate the uncertainty of the focal lengths to the poses.

Cross-validation misses it: where the matches leave a focal length free, both halves keep the same prior.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ugg4d.geometry.alignment import compute_path_discrepancy
from ugg4d.geometry.poses import compute_relative_pose, compute_rotation_angle, compute_se3_exp
from ugg4d.runtime.subsampling import sample_uniform_frames
from ugg4d.sfm.bundle.adjust import NormalEquations
from ugg4d.sfm.bundle.problem import HINT_FOCAL_WEIGHT, Problem, State
from ugg4d.sfm.bundle.schur import FOCAL

_SIGMA_FACTOR = 6  # match errors are correlated, so the normal equations understate sigma by about this
_PREDICTED_FOCAL_SIGMA = 0.6  # of its logarithm: the model predicts under half of a long lens's focal length
_MAX_TESTED_GROUPS = 8
_LINEAR_STEP = 0.01


class FocalUncertainty(NamedTuple):
    """One standard deviation of a log focal length, and how far the cameras move with it."""

    sigma: float = 0.0
    rotation: float = 0.0
    """RMS degrees between consecutive keyframes."""
    path: float = 0.0
    """As `compute_path_discrepancy`."""


def compute_focal_uncertainty(problem: Problem, state: State) -> FocalUncertainty:
    """Return the largest values over the intrinsics groups whose focal length is free."""
    model = problem.intrinsics_model
    free = np.flatnonzero(~model.known)
    if not len(free):
        return FocalUncertainty()
    is_hinted, predicted_weight = model.focal_weight >= HINT_FOCAL_WEIGHT, (_SIGMA_FACTOR / _PREDICTED_FOCAL_SIGMA) ** 2
    model = replace(model, focal_fixed=False, focal_weight=np.where(is_hinted, model.focal_weight, predicted_weight))
    system = NormalEquations.linearise(replace(problem, intrinsics_model=model), state)

    def propagate(keyframe: int) -> tuple[float, float, float]:
        step = _SIGMA_FACTOR * system.compute_sigma_step(keyframe, FOCAL)
        moved = state.c2w @ compute_se3_exp(-_LINEAR_STEP * step[:, :6])
        old, new = (compute_relative_pose(c2w[:-1], c2w[1:])[:, :3, :3] for c2w in (state.c2w, moved))
        rotation = np.sqrt(np.square(compute_rotation_angle(old.swapaxes(1, 2) @ new)).mean())
        return step[keyframe, FOCAL], rotation / _LINEAR_STEP, compute_path_discrepancy(moved, state.c2w) / _LINEAR_STEP

    keyframes = free[np.unique(model.groups[free], return_index=True)[1]].tolist()
    return FocalUncertainty(*np.max(list(map(propagate, sample_uniform_frames(keyframes, _MAX_TESTED_GROUPS))), 0))
