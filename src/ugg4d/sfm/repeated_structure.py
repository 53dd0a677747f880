"""Use missing matches to tell two views of one structure from views of two copies of it."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from ugg4d.geometry.poses import invert_poses, scale_translation
from ugg4d.matching.graphs import cluster_by_affinity
from ugg4d.matching.view_graph import ImagePair
from ugg4d.runtime.array_types import Flags, Indices, Pose
from ugg4d.runtime.components import find_connected_components
from ugg4d.sfm.bundle.problem import Problem, State
from ugg4d.sfm.bundle.residuals import TOLERANCE, fit_depths
from ugg4d.sfm.missing_matches import MatchCounts, MissingMatchCounter
from ugg4d.sfm.relative_pose import estimate_relative_motion

_MAX_MISSING_FRACTION = 0.02  # of the expected matches
_MIN_MISSING_COUNT = 60  # between two groups, beyond that fraction
_MIN_CLOSEST_FRACTION = 0.95  # of the largest expected count, for a pair to be among the closest
_DEPTH_SIGMA = 0.15  # of log depth


class OverlapVerifier:
    def __init__(self, problem: Problem, state: State) -> None:
        self._problem, self._state, self._counter = problem, state, MissingMatchCounter(problem, state)

    def group_keyframes(self, is_step_certain: Flags) -> Indices:
        """Label the groups of keyframes that the solution superimposes, although their surroundings differ.

        `is_step_certain` [K-1] says which consecutive keyframes must stay in one group.
        """
        runs = np.cumsum([0, *~is_step_certain])
        edges = self._problem.graph.edges
        counts = {pair: MatchCounts(0, 0) for pair in edges if runs[pair[0]] != runs[pair[1]]}
        for keyframe, run in enumerate(runs):
            by_target = self._counter.count_solved_pairs(keyframe, runs != run)
            counts |= {(keyframe, target): target_counts for target, target_counts in by_target.items()}
        groups = _merge_groups(runs, counts, _sum_scores, -_MIN_MISSING_COUNT)
        # A merge gives a group new closest pairs.
        while (merged := _merge_groups(groups, counts, _compute_final_affinity, 0)).max() < groups.max():
            groups = merged
        return groups

    def score_pair(self, pair: ImagePair) -> float:
        """Match `pair` densely under the relative pose that its own matches give, whatever the solution's.

        The score is positive if the overlap matches, negative if part of it does not, and 0 without evidence.
        """
        motion = estimate_relative_motion(self._problem, self._state, pair, solved=True)
        scale = float(np.exp(motion.log_scale))
        inverse = scale_translation(invert_poses(motion.pose), 1 / scale)
        return self._score_direction(*pair, motion.pose, scale) + self._score_direction(*pair[::-1], inverse, 1 / scale)

    def _score_direction(self, keyframe: int, target: int, relative_pose: Pose, depth_scale: float) -> float:
        problem, points = self._problem, self._counter.get_confirmed_points(keyframe)
        c2w = self._state.c2w.copy()
        c2w[target] = c2w[keyframe] @ invert_poses(relative_pose)
        state = replace(self._state, c2w=c2w)
        flow = self._counter.predict_flow(state, keyframe, target)
        matches = problem.graph.views.match_points(keyframe, target, points.pixels, flow, search=True)
        edges = problem.build_edges(state, keyframe, [target], matches.source, matches.rows[None])
        depths = -np.log(problem.get_camera(state, keyframe).project(points.positions)[1])
        weights = fit_depths(
            edges._replace(sigma_scale=2), depths, depths, np.full_like(depths, _DEPTH_SIGMA), TOLERANCE, 2
        ).weights
        camera = problem.get_camera(state, target)
        return _compute_score(self._counter.count_hypothesis(keyframe, target, camera, depth_scale, weights[0] > 0.5))


def _merge_groups(
    groups: Indices,
    counts: Mapping[tuple[int, int], MatchCounts],
    compute_affinity: Callable[[list[MatchCounts], list[MatchCounts]], float],
    min_affinity: float,
) -> Indices:
    """`counts` is by source and target keyframe. `compute_affinity` gets those of two groups, in each direction."""
    by_groups: dict[tuple[int, int], tuple[list[MatchCounts], list[MatchCounts]]] = defaultdict(lambda: ([], []))
    for pair, pair_counts in counts.items():
        source, target = groups[list(pair)].tolist()
        if source != target:
            by_groups[min(source, target), max(source, target)][source > target].append(pair_counts)
    affinities = {pair: compute_affinity(*directions) for pair, directions in by_groups.items()}
    return find_connected_components(groups.max() + 1, np.array(cluster_by_affinity(affinities, min_affinity)))[groups]


def _sum_scores(forward: list[MatchCounts], backward: list[MatchCounts]) -> float:
    return sum(map(_compute_score, forward + backward))


def _compute_final_affinity(forward: list[MatchCounts], backward: list[MatchCounts]) -> float:
    """Return -inf if both directions lack matches, in total and in their closest pairs, or else the expected count.

    Blur loses matches in one direction only, and moving objects or inexact cameras in the wide pairs only.
    """
    is_conflict = _lacks_matches(forward) and _lacks_matches(backward)
    return -np.inf if is_conflict else sum(counts.expected for counts in forward + backward)


def _lacks_matches(pairs: list[MatchCounts]) -> bool:
    min_expected = _MIN_CLOSEST_FRACTION * max((counts.expected for counts in pairs), default=0)
    closest = [counts for counts in pairs if counts.expected >= min_expected]
    return sum(map(_compute_score, pairs)) < 0 and sum(map(_compute_score, closest)) < 0


def _compute_score(counts: MatchCounts) -> float:
    return _MAX_MISSING_FRACTION * counts.expected + counts.distinctive - counts.missing
