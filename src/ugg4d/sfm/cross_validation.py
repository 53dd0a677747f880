"""Two-fold cross-validation: adjust the cameras on half of every image, and evaluate them on the other half.

The two solutions also differ in any quantity that the images constrain weakly or inconsistently.
"""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from ugg4d.geometry.alignment import compute_path_discrepancy
from ugg4d.geometry.poses import compute_relative_pose, compute_rotation_angle
from ugg4d.matching.view_graph import ImagePair
from ugg4d.runtime.array_types import Flags, Indices, Poses, Series
from ugg4d.runtime.components import find_connected_components
from ugg4d.runtime.threads import threaded_map
from ugg4d.sfm.bundle.adjust import NormalEquations
from ugg4d.sfm.bundle.problem import Problem, State
from ugg4d.sfm.bundle.residuals import TOLERANCE
from ugg4d.sfm.covisibility import compute_overlap
from ugg4d.sfm.inliers import MIN_SUPPORT_INLIER_RATIO, compute_robust_weights, find_pair_inliers
from ugg4d.sfm.repeated_structure import OverlapVerifier
from ugg4d.sfm.weak_connectivity import MIN_EDGE_INLIERS, find_disputed_keyframes, find_weakly_connected_keyframes

_SIGMA_SCALES = (3, 1.5)
_MAX_CHANGED_INLIER_RATIO, _MIN_CHANGED_OVERLAP = 0.02, 0.65  # of the best target's inliers; of the image
_HELD_OUT_POINTS = 400  # in each half
_MIN_STRONG_PAIR_FEATURES, _MAX_SHORT_CYCLE = 50, 12  # feature matches; keyframes


@dataclass(frozen=True)
class CrossValidation:
    """Arrays have one entry per keyframe."""

    error: Series
    """The median reprojection error of held-out matches, in working pixels. NaN if there are none."""
    inlier_ratio: Series
    """Among the initial, unguided matches. NaN if there are none."""
    components: Indices
    """Connected-component labels, over the edges with at least `MIN_EDGE_INLIERS`."""
    weakly_connected: Flags
    """Outside the largest component that three-view points or triangles of edges make rigid."""
    disputed: Flags
    """On the smaller side of a cut that many of the matches across it contradict."""
    rotation_discrepancy: Series
    """Degrees between the two solutions' rotations relative to the best-matched keyframe."""
    path_discrepancy: float
    """The RMS distance between the two aligned camera paths, as a fraction of their radius."""
    focal_discrepancy: float
    """The median absolute log ratio of the two solutions' focal lengths."""
    scale_drift: float
    """The change in the log ratio of the two paths' lengths, from the first third of the shot to the last."""
    contradicted_pairs: list[ImagePair]
    """Pairs of nearby keyframes whose overlap matches under another relative pose than the solution's."""
    content_changed: Flags
    """Whether a later keyframe overlaps this one according to the cameras, but has almost no inliers."""


def cross_validate(problem: Problem, state: State) -> CrossValidation:
    halves = [state, state]
    for half in (0, 1):
        for sigma_scale in _SIGMA_SCALES:
            system = NormalEquations.linearise(replace(problem, half=half), halves[half], sigma_scale)
            halves[half] = system.apply_step(1.0)

    def evaluate_keyframe(keyframe: int) -> tuple[float, np.ndarray, float]:
        others = problem.graph.get_flow_neighbours(keyframe) or problem.graph.neighbours[keyframe]
        inlier_mask = np.concatenate([find_pair_inliers(problem, state, keyframe, other)[2] for other in others[:2]])
        return *_evaluate_held_out(problem, state, halves, keyframe), inlier_mask.mean() if len(inlier_mask) else np.nan

    keyframes = range(len(problem))
    errors, shared, inlier_ratios = zip(*threaded_map(evaluate_keyframe, keyframes), strict=True)
    targets = [packed.targets for packed in problem.packed_matches]
    inlier_counts = [counts.diagonal() for counts in shared]
    strong_edges = [
        (keyframe, target)
        for keyframe in keyframes
        for target in targets[keyframe][inlier_counts[keyframe] >= MIN_EDGE_INLIERS]
    ]
    best = [targets[keyframe][inlier_counts[keyframe].argmax()] for keyframe in keyframes]
    first, second = (compute_relative_pose(half_state.c2w, half_state.c2w[best])[:, :3, :3] for half_state in halves)
    log_focal_ratios = np.log(halves[0].intrinsics[:, 0, 0] / halves[1].intrinsics[:, 0, 0])
    support, opposition = _count_support_and_opposition(problem, state)
    edges, score_pair = problem.graph.edges, cache(OverlapVerifier(problem, state).score_pair)

    def score_strongest(pairs: list[ImagePair]) -> float:
        return score_pair(max(pairs, key=lambda pair: (edges[pair].feature_match_count, edges[pair].forward.count)))

    return CrossValidation(
        error=np.array(errors),
        inlier_ratio=np.array(inlier_ratios),
        components=find_connected_components(len(problem), np.array(strong_edges)),
        weakly_connected=find_weakly_connected_keyframes(targets, shared),
        disputed=find_disputed_keyframes(len(problem), support, opposition, score_strongest),
        rotation_discrepancy=compute_rotation_angle(first.swapaxes(1, 2) @ second),
        path_discrepancy=compute_path_discrepancy(halves[0].c2w, halves[1].c2w),
        focal_discrepancy=float(np.median(np.abs(log_focal_ratios))),
        scale_drift=_compute_scale_drift(halves[0].c2w, halves[1].c2w),
        contradicted_pairs=[
            (a, b)
            for a, b in opposition
            if edges[a, b].feature_match_count >= _MIN_STRONG_PAIR_FEATURES
            and b - a <= _MAX_SHORT_CYCLE
            and score_pair((a, b)) > 0
        ],
        content_changed=np.array([_is_content_changed(problem, state, i, inlier_counts[i]) for i in keyframes]),
    )


def _count_support_and_opposition(problem: Problem, state: State) -> tuple[dict[ImagePair, int], dict[ImagePair, int]]:
    """Count the inliers of the pairs that agree with `state`, and the outliers of feature-matched pairs that do not.

    An outlier counts only if its point is an inlier in another pair; otherwise it may lie on a moving object.
    """

    def count_matches(pair: ImagePair) -> tuple[bool, int]:
        keyframe, (_, matched, inlier_mask) = pair[0], find_pair_inliers(problem, state, *pair)
        if inlier_mask.mean() >= MIN_SUPPORT_INLIER_RATIO:
            return True, int(inlier_mask.sum())
        packed = problem.packed_matches[keyframe]
        indices, matches = packed.read_matched()
        is_outlier = np.isin(indices, matched[~inlier_mask])
        indices, matches = indices[is_outlier], matches[:, is_outlier]
        edges = problem.build_edges(state, keyframe, packed.targets, problem.graph.points[keyframe][indices], matches)
        return False, int((compute_robust_weights(problem, state, keyframe, edges, indices) > 0.5).any(0).sum())

    pairs = [pair for pair, edge in problem.graph.edges.items() if edge.forward.count]
    support, opposition = {}, {}
    for pair, (agrees, count) in zip(pairs, threaded_map(count_matches, pairs), strict=True):
        if agrees:
            support[pair] = count
        elif problem.graph.edges[pair].feature_match_count:
            opposition[pair] = count
    return support, opposition


def _evaluate_held_out(problem: Problem, state: State, halves: list[State], keyframe: int) -> tuple[float, np.ndarray]:
    """Return the median error of each half under the other's cameras, and [E,E] inliers shared by two targets."""
    packed, points = problem.packed_matches[keyframe], problem.graph.points[keyframe]
    (indices, matches), errors, shared = packed.read_matched(), [], np.zeros((len(packed.targets),) * 2)
    stride = 1 + len(indices) // (2 * _HELD_OUT_POINTS)
    for half, other in enumerate(halves[::-1]):
        held_out = np.flatnonzero(problem.is_in_half(keyframe, points[indices], half))[::stride]
        edges = problem.build_edges(other, keyframe, packed.targets, points[indices[held_out]], matches[:, held_out])
        weights = compute_robust_weights(problem, state, keyframe, edges, indices[held_out])
        matched = edges.matches[..., 2] > 0
        inverse_sigma = np.linalg.norm(edges.matches[matched, 2:], axis=-1) / 2**0.5
        errors.append(TOLERANCE * np.sqrt(1 / weights[matched].clip(1e-6) - 1) / inverse_sigma)
        inlier_mask = (weights > 0.5).astype(np.float32)
        shared += stride * inlier_mask @ inlier_mask.T
    all_errors = np.concatenate(errors)
    return float(np.median(all_errors)) if len(all_errors) else np.nan, shared


def _is_content_changed(problem: Problem, state: State, keyframe: int, inlier_counts: np.ndarray) -> bool:
    targets = problem.packed_matches[keyframe].targets
    missing = targets[(targets > keyframe) & (inlier_counts < _MAX_CHANGED_INLIER_RATIO * inlier_counts.max())]
    unmasked = [target for target in missing if not {keyframe, target} & set(problem.graph.views.masks)]
    return bool(unmasked) and compute_overlap(problem, state, keyframe, np.array(unmasked)).max() > _MIN_CHANGED_OVERLAP


def _compute_scale_drift(first: Poses, second: Poses) -> float:
    steps = np.linalg.norm(np.diff([first[:, :3, 3], second[:, :3, 3]], axis=1), axis=-1)
    early, _, late = (third.sum(1) + 1e-9 for third in np.array_split(steps, 3, axis=1))
    return float(abs(np.log(early[0] / early[1] * late[1] / late[0]))) if len(first) > 9 else 0.0
