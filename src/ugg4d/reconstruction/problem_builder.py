"""A shot's bundle adjustment problem, from its view graph, the model's prior and given depth."""

from dataclasses import replace
from functools import partial

import cv2
import numpy as np

from ugg4d.depth.densification import complete_depth
from ugg4d.geometry.projection import resize_sparse_depth
from ugg4d.matching.patch_tracking import sample_half_size_map
from ugg4d.matching.view_graph import ViewGraph
from ugg4d.reconstruction.constraints import compute_depth_scale
from ugg4d.reconstruction.estimate import Estimate
from ugg4d.reconstruction.view_graph_builder import MatchedFrames
from ugg4d.runtime.stack import DiskBackedStack
from ugg4d.runtime.threads import threaded_map
from ugg4d.sfm.bundle.problem import IntrinsicsModel, Problem, State
from ugg4d.sfm.rolling_shutter import estimate_shutter

_MODEL_SIGMA, _GIVEN_SIGMA = 0.15, 0.003  # of log depth
_MIN_GIVEN_POINTS = 100  # fewer cannot constrain the model's errors, and only set the scale at the end


def build_problem(
    frames: MatchedFrames, graph: ViewGraph, prior: Estimate, intrinsics_model: IntrinsicsModel
) -> tuple[Problem, State, Estimate]:
    """Return the problem, its initial state, and `prior` with given depth merged in."""
    observation, scale, count = frames.observation, compute_depth_scale(frames.observation, prior), len(graph)
    depths, point_priors, fixed_depth = DiskBackedStack(np.float32), DiskBackedStack(np.float32), np.zeros(count, bool)
    for keyframe, frame in enumerate(graph.frame_indices):
        depth, points = prior.depth[keyframe], graph.points[keyframe]
        sigma = np.full(len(points), _MODEL_SIGMA)
        if scale and frame in observation.depth:
            given = resize_sparse_depth(observation.depth[frame], graph.views.get_map_size(keyframe)) / np.float32(
                scale
            )
            measured = sample_half_size_map(given, points, cv2.INTER_NEAREST) > 0
            if measured.sum() >= _MIN_GIVEN_POINTS:
                depth = complete_depth(given, depth, graph.views.colour[keyframe])
                sigma[measured], fixed_depth[keyframe] = _GIVEN_SIGMA, True
        depths[keyframe] = depth
        point_priors[keyframe] = np.stack([-np.log(sample_half_size_map(depth, points, cv2.INTER_NEAREST)), sigma])

    shutters = np.zeros((count, 3, 3))
    if frames.is_sequential:
        shutters[:] = list(threaded_map(partial(estimate_shutter, frames.chain), graph.frame_indices))
    segments = np.searchsorted([segment.stop for segment in frames.segments], graph.frame_indices, "right")
    same_scale_pairs = np.flatnonzero(segments[:-1] == segments[1:])[:, None] + [0, 1]
    log_inverse_depth = [point_prior[0].copy() for point_prior in point_priors]
    medians, fixed_pose = np.array([np.median(values) for values in log_inverse_depth]), np.zeros(count, bool)
    problem = Problem(
        graph, [], point_priors, medians, shutters, intrinsics_model, same_scale_pairs, fixed_pose, fixed_depth
    )
    return problem, State.from_pinhole(prior.c2w, prior.intrinsics, log_inverse_depth), replace(prior, depth=depths)
