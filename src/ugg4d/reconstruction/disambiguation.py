"""The stage that sends a shot back to mapping without the pairs that match only on a repeated structure."""

from dataclasses import replace

import numpy as np

from ugg4d.findings import Finding
from ugg4d.matching.view_graph import ImagePair
from ugg4d.reconstruction.keyframes import split_segments
from ugg4d.reconstruction.mapping import map_components
from ugg4d.reconstruction.restarts import Restart
from ugg4d.reconstruction.shot import Context, RefinedShot
from ugg4d.sfm.inliers import MIN_SUPPORT_INLIER_RATIO, find_pair_inliers
from ugg4d.sfm.repeated_structure import OverlapVerifier


def retry_without_false_pairs(shot: RefinedShot, context: Context) -> Restart | None:
    """Map `shot` again if it superimposes two copies of a structure. Every restart removes edges, so they end.

    The groups become separate shots, unless pairs that the first solution rejected connect them.
    """
    problem, state, frames = shot.reconstruction.problem, shot.reconstruction.state, shot.frames
    if problem.fixed_pose.any() or not context.config.sfm.disambiguate:
        return None
    graph = problem.graph
    # Consecutive photos may show different copies. Video frames cannot, nor can images as closely spaced.
    is_step_certain = np.array([graph.is_continuous(keyframe, keyframe + 1) for keyframe in range(len(graph) - 1)])
    is_step_certain &= frames.observation.is_video | (np.diff(graph.frame_indices) > 1)
    with context.progress.stage("checking"):
        groups = OverlapVerifier(problem, state).group_keyframes(is_step_certain)
    if not groups.any():
        return None

    def is_plausible(pair: ImagePair) -> bool:
        """The solution is right within a group and wrong between two, where a true pair must contradict it."""
        edge, inlier_mask = graph.edges[pair], find_pair_inliers(problem, state, *pair)[2]
        is_contradicted = inlier_mask.sum() < MIN_SUPPORT_INLIER_RATIO * len(inlier_mask)
        if groups[pair[0]] == groups[pair[1]]:
            return edge.is_continuous or not is_contradicted
        return bool(is_contradicted and edge.feature_match_count and not edge.is_continuous)

    if len(kept := list(filter(is_plausible, graph.edges))) == len(graph.edges):
        return None
    continuous = np.ones(len(frames.chain) - 1, bool)
    continuous[[segment.start - 1 for segment in frames.segments[1:]]] = False
    continuous[graph.frame_indices[1:][groups[:-1] != groups[1:]] - 1] = False
    frames = replace(frames, graph=graph.select_edges(kept), segments=split_segments(continuous))
    message = "some images match only on what seems a repeated structure, and those matches were ignored"
    finding = Finding("repeated-structure", f"{message}: if it is one object that was moved, mask its surroundings")
    return Restart(frames, map_components(frames, shot.prior, context), finding)
