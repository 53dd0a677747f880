"""Global structure from motion: relative poses, cycle filtering, motion averaging and bundle adjustment."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from ugg4d.matching.view_graph import ImagePair, ViewGraph
from ugg4d.options import LensModel
from ugg4d.runtime.array_types import Series
from ugg4d.sfm.bundle.adjust import COARSE_SCHEDULE, NormalEquations, adjust_bundle
from ugg4d.sfm.bundle.problem import IntrinsicsModel, Problem, State
from ugg4d.sfm.cycle_consistency import select_consistent_pairs
from ugg4d.sfm.intrinsics_selection import assume_fisheye, fix_focal, is_focal_spurious, select_intrinsics_model
from ugg4d.sfm.motion_averaging import average_motions
from ugg4d.sfm.pair_voting import filter_outvoted_pairs
from ugg4d.sfm.reconstruction import Reconstruction
from ugg4d.sfm.relative_pose import RelativeMotion, estimate_relative_motion

_PRIOR_RESTART_SCHEDULE = (200, 200, 100, *COARSE_SCHEDULE)
_MIN_SUPPORT_GAIN = 1.005


def run_global_mapper(problem: Problem, predicted: State, lens_model: LensModel) -> Reconstruction:
    """Solve the cameras of a connected view graph, starting from the model's `predicted` state."""
    if lens_model == "fisheye":
        predicted = assume_fisheye(problem, predicted)
    mapped = _map_keyframes(problem, predicted, lens_model)
    if is_focal_spurious(mapped.problem, mapped.solution):  # it has biased the relative poses too
        return _map_keyframes(fix_focal(problem), predicted, lens_model)
    return mapped


def _map_keyframes(problem: Problem, predicted: State, lens_model: LensModel) -> Reconstruction:
    """Alternate relative pose estimation and bundle adjustment, until the number of inliers stops growing.

    Long cycles close only once intrinsics and depth are known.
    """
    problem, motions, pairs = _estimate_voted_motions(problem, predicted)
    graph, state, best, pinhole_solution = problem.graph, predicted, None, None
    for _ in range(problem.config.max_iterations):
        if best:
            motions = _estimate_motions(problem, state, graph.edges, solved=True)
            pairs = _select_pairs(problem, graph, motions)
        kept = {pair: motions[pair] for pair in pairs}
        if best and not _has_new_constraints(kept, best.problem):
            break
        # These pairs keep the graph connected through the predicted pose, but their matches were rejected.
        unmatched = {pair for pair in pairs if kept[pair].origin == "guessed" and graph.edges[pair].tracking_lost}
        problem = problem.select_pairs(pairs, unmatched)
        start = _initialise_state(state, kept, problem)
        sigma_scales = COARSE_SCHEDULE[1:] if len(pairs) >= len(graph) else COARSE_SCHEDULE[3:]
        system = adjust_bundle(problem, start, sigma_scales, 4)
        if improved := best is None or system.solution.support > _MIN_SUPPORT_GAIN * best.solution.support:
            previous, previous_model = (problem, system.state), problem.intrinsics_model
            problem, system = select_intrinsics_model(problem, system, lens_model)
            if pinhole_solution is None and problem.intrinsics_model is not previous_model:
                pinhole_solution = previous
            if problem.intrinsics_model.reframed and not previous_model.reframed and problem.config.readjust_reframed:
                system = min(system, readjust_from_priors(problem, system.state), key=lambda candidate: candidate.cost)
        if best is None or system.solution.support > best.solution.support:
            initial = best.initial_state if best else replace(start, intrinsics=predicted.intrinsics)
            best, state = Reconstruction(problem, system.solution, initial, pinhole_solution), system.state
        if not improved:
            break
    assert best is not None
    return best


def _estimate_voted_motions(
    problem: Problem, state: State
) -> tuple[Problem, dict[ImagePair, RelativeMotion], list[ImagePair]]:
    """Return `problem` without outvoted matches, every pair's initial motion, and the cycle-consistent pairs."""
    motions = _estimate_motions(problem, state, problem.graph.edges, solved=False)
    pairs = _select_pairs(problem, problem.graph, motions)
    for _ in range(problem.config.max_iterations):
        graph, votes = problem.graph, {pair: motion.votes for pair, motion in motions.items()}
        if not problem.config.pair_voting or not (outvoted := filter_outvoted_pairs(graph, votes, pairs)):
            break
        problem = replace(problem, graph=replace(graph, edges={**graph.edges, **outvoted}))
        motions |= _estimate_motions(problem, state, outvoted, solved=False)
        pairs = _select_pairs(problem, problem.graph, motions)
    return problem, motions, pairs


def _select_pairs(problem: Problem, graph: ViewGraph, motions: Mapping[ImagePair, RelativeMotion]) -> list[ImagePair]:
    # Consecutive frames are trusted only at a high inlier ratio: at a low one, the wrong motion may have won.
    min_ratio = problem.config.min_trusted_inlier_ratio
    trusted = {
        pair
        for pair, edge in graph.edges.items()
        if edge.is_continuous and motions[pair].inlier_count > min_ratio * edge.forward.count
    }
    return select_consistent_pairs(motions, trusted)


def _estimate_motions(
    problem: Problem, state: State, pairs: Collection[ImagePair], solved: bool
) -> dict[ImagePair, RelativeMotion]:
    # Single-threaded: the NumPy calls are so short that contention for the GIL would dominate.
    return {pair: estimate_relative_motion(problem, state, pair, solved) for pair in pairs}


def readjust_from_priors(problem: Problem, state: State) -> NormalEquations:
    """Reset the depths to their priors and adjust with the priors dominant, which undoes a depth reversal.

    A reversal arises from pairs estimated on a moving object, or from a principal-point shift fitted as rotation.
    """
    return adjust_bundle(problem, problem.reset_depths(state), _PRIOR_RESTART_SCHEDULE, 4)


def _has_new_constraints(motions: Mapping[ImagePair, RelativeMotion], problem: Problem) -> bool:
    """Return whether any of `motions` disagrees with the current cameras or is not yet part of `problem`."""
    return any(
        motion.origin == "measured"
        or (second not in problem.packed_matches[first].targets and first not in problem.packed_matches[second].targets)
        for (first, second), motion in motions.items()
        if motion.origin != "guessed"
    )


def _initialise_state(state: State, motions: Mapping[ImagePair, RelativeMotion], problem: Problem) -> State:
    c2w, log_scales = average_motions(motions, problem.fixed_depth)
    depths = [values - float(change) for values, change in zip(state.log_inverse_depth, log_scales, strict=True)]
    alignment = state.alignment - np.outer(log_scales, np.eye(1, state.alignment.shape[1]))
    intrinsics = state.intrinsics.copy()
    intrinsics[:, :2, :2] *= np.exp(_compute_median_focal_changes(motions, problem.intrinsics_model))[:, None, None]
    return replace(state, c2w=c2w, intrinsics=intrinsics, log_inverse_depth=depths, alignment=alignment)


def _compute_median_focal_changes(motions: Mapping[ImagePair, RelativeMotion], model: IntrinsicsModel) -> Series:
    """Return for each keyframe the median `log_focal_change` over the pairs of its intrinsics group."""
    groups = np.arange(len(model.groups)) if model.zoom else model.groups
    changes_by_group = defaultdict(list)
    for pair, motion in motions.items():
        for keyframe, change in zip(pair, motion.log_focal_change, strict=True):
            changes_by_group[groups[keyframe]].append(change)
    medians = {group: np.median(changes) for group, changes in changes_by_group.items()}
    return np.array([medians[group] for group in groups]) * ~model.known
