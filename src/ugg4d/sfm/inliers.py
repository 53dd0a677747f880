"""Classify matches as inliers or outliers of a solution."""

import numpy as np

from ugg4d.matching.matches import Matches
from ugg4d.runtime.array_types import Flags, Indices
from ugg4d.sfm.bundle.problem import Problem, State
from ugg4d.sfm.bundle.residuals import TOLERANCE, Edges, fit_depths

MIN_SUPPORT_INLIER_RATIO = 0.2
"""A pair with a lower inlier ratio contradicts the cameras."""


def find_pair_inliers(problem: Problem, state: State, keyframe: int, target: int) -> tuple[Matches, Indices, Flags]:
    """Return the pair's unguided matches, their point indices, and their inlier mask at twice `TOLERANCE`."""
    matches = problem.graph.get_matches(keyframe, target)
    indices = np.flatnonzero(matches.valid)
    matches = matches[indices]
    edges = problem.build_edges(state, keyframe, [target], matches.source, matches.rows[None])._replace(sigma_scale=2)
    return matches, indices, compute_robust_weights(problem, state, keyframe, edges, indices)[0] > 0.5


def compute_robust_weights(
    problem: Problem, state: State, keyframe: int, edges: Edges, point_indices: Indices
) -> np.ndarray:
    """Return the [E,N] weights of the matches in `edges`, after refining only the depths that `state` has."""
    depths = state.log_inverse_depth[keyframe][point_indices]
    return fit_depths(edges, depths, depths, problem.priors[keyframe][1, point_indices], TOLERANCE, 2).weights
