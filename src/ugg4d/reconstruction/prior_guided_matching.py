"""Matching of neighbours that neither flow nor features connect, from the flow that the model's geometry predicts."""

from dataclasses import replace
from itertools import pairwise

import cv2
import numpy as np

from ugg4d.geometry.camera import Camera
from ugg4d.geometry.projection import fill_depth_holes, resize_depth
from ugg4d.matching.graphs import DisjointSets
from ugg4d.matching.optical_flow import refine_flow
from ugg4d.matching.pair_matching import add_flow_matches
from ugg4d.matching.view_graph import NO_MATCHES, Edge, MatchStore, ViewGraph
from ugg4d.progress import Progress
from ugg4d.reconstruction.estimate import Estimate
from ugg4d.reconstruction.model_prior import PriorPredictor
from ugg4d.reconstruction.view_graph_builder import MatchedFrames
from ugg4d.runtime.array_types import Flow, Indices
from ugg4d.runtime.stack import DiskBackedStack


def connect_gaps(
    frames: MatchedFrames, prior: Estimate, predictor: PriorPredictor, progress: Progress
) -> MatchedFrames:
    """Add an edge across each gap whose guided flow yields enough consistent matches."""
    if (graph := frames.graph) is None:
        return frames
    edges, components, store, flow_storage = (
        dict(graph.edges),
        DisjointSets(),
        MatchStore(),
        DiskBackedStack(np.float32),
    )
    for pair in edges:
        components.merge(*pair)
    for pair in pairwise(range(len(graph))):
        edge, keyframes = edges.get(pair, Edge(NO_MATCHES, NO_MATCHES)), np.array(pair)
        if edge.tracking_lost:
            sampled = prior.take(keyframes)
        elif frames.is_sequential or components.are_connected(*pair) or len({*map(graph.views.get_size, pair)}) > 1:
            continue
        else:
            with progress.stage("sampling"):
                sampled = predictor.sample_window(frames, graph.frame_indices[keyframes], is_sparse=True)
        flows = [
            _compute_guided_flow(graph, keyframes[order], sampled.take(order)) for order in np.array([[0, 1], [1, 0]])
        ]
        edge = replace(edge, forward=NO_MATCHES, backward=NO_MATCHES)
        edge, is_verified = add_flow_matches(graph, pair, edge, flows, store, flow_storage)
        if is_verified:
            edges[pair] = edge
            components.merge(*pair)
    return replace(frames, graph=replace(graph, edges=edges))


def _compute_guided_flow(graph: ViewGraph, keyframes: Indices, sampled: Estimate) -> Flow:
    size, map_size = graph.views.get_size(keyframes[0]), graph.views.get_map_size(keyframes[0])
    source, target = (Camera(sampled.c2w[i], sampled.intrinsics[i], size).resize(map_size) for i in (0, 1))
    flow = source.compute_rigid_flow(target, resize_depth(fill_depth_holes(sampled.depth[0]), map_size))
    flow = cv2.blur(flow.clip(-2 * max(map_size), 2 * max(map_size)), (7, 7))
    return refine_flow(graph.views.get_map_grey(keyframes[0]), graph.views.get_map_grey(keyframes[1]), flow)
