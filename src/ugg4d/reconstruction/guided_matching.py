"""Matching of wider keyframe pairs, starting from the flow that the current solution predicts."""

from dataclasses import replace

import cv2
import numpy as np

from ugg4d.imaging.morphology import make_disc
from ugg4d.matching.matches import Matches
from ugg4d.matching.patch_tracking import CELL_SIZE, sample_half_size_map
from ugg4d.progress import Progress
from ugg4d.reconstruction.keyframe_depth import KeyframeMaps
from ugg4d.runtime.array_types import Flags, Indices, Map, Pixels, Series
from ugg4d.runtime.stack import DiskBackedStack
from ugg4d.runtime.threads import threaded_map
from ugg4d.sfm.bundle.packed_matches import PackedMatches
from ugg4d.sfm.bundle.problem import Problem, State
from ugg4d.sfm.covisibility import find_covisible_keyframes, predict_flow

_PATCH_RADIUS = 3  # pixels at map size
_MAX_MOVING_FRACTION = 0.85  # a larger median indicates wrong cameras, which need those points to be corrected


def rematch_keyframes(problem: Problem, state: State, maps: KeyframeMaps, stale: Flags, progress: Progress) -> Problem:
    """Return `problem` with the static points of the `stale` keyframes matched in every covisible keyframe."""
    graph, storage = problem.graph, DiskBackedStack(np.float32, copy_on_read=False)
    ignore_masks = np.median([(probability > 0.5).mean() for probability in maps.motion]) > _MAX_MOVING_FRACTION

    def match_keyframe(keyframe: int) -> tuple[PackedMatches, Flags]:
        if problem.static is not None and not stale[keyframe]:
            return problem.packed_matches[keyframe], problem.static[keyframe]
        points, depth, neighbours = graph.points[keyframe], maps.depth[keyframe], graph.get_flow_neighbours(keyframe)
        by_target = problem.packed_matches[keyframe].unpack(points)
        # A photo may depend on a few verified features, so neither a guided match nor a mask overrides those.
        is_photo = not any(graph.get_edge(keyframe, other).is_continuous for other in graph.neighbours[keyframe])
        verified = is_photo & (np.arange(len(points)) >= graph.views.sizes[keyframe].prod() // CELL_SIZE**2)
        weights = np.where(
            ignore_masks | verified, np.float32(1), sample_static_probability(maps.motion[keyframe], points)
        )
        static = weights > 0.5

        def match_target(target: int, indices: Indices) -> None:
            flow = predict_flow(problem, state, keyframe, target, depth)
            subset = graph.views.match_points(keyframe, target, points[indices], flow, search=target not in neighbours)
            matches = Matches.from_sparse_rows(points, indices, subset.rows)
            # Flow or features may have matched a point for which the prediction fails.
            if target in by_target:
                matches = by_target[target].mask_valid(verified).fill_from(matches).fill_from(by_target[target])
            by_target[target] = matches

        targets, candidates = find_covisible_keyframes(problem, state, keyframe), static
        for target in (target for target in targets if target in neighbours):
            match_target(target, np.flatnonzero(static))
        # In a video, a point without a match in the adjacent keyframes has none in the others.
        if neighbours and not is_photo:
            candidates = static & np.any([matches.valid for matches in by_target.values()], 0)
        for target in (target for target in targets if target not in neighbours):
            match_target(target, np.flatnonzero(candidates))
        static_matches = {target: matches.scale_weights(weights * static) for target, matches in by_target.items()}
        return problem.pack_matches(keyframe, static_matches, storage), static

    results = progress.track("matching", threaded_map(match_keyframe, range(len(graph))), len(graph))
    packed_matches, static = zip(*results, strict=True)
    return replace(problem, packed_matches=packed_matches, static=static)


def sample_static_probability(motion: Map, points: Pixels) -> Series:
    """Use the whole patch of each of `points`, which may overlap a moving object that the point is not on."""
    return 1 - sample_half_size_map(cv2.dilate(motion, make_disc(_PATCH_RADIUS)), points)
