"""Construction of view graph edges from feature matches, optical flow, or both."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ugg4d.matching.feature_matching import IndexPairs
from ugg4d.matching.flow_chain import FlowChain, estimate_bidirectional_flow
from ugg4d.matching.flow_tracking import track_points
from ugg4d.matching.geometric_verification import FeatureMatcher
from ugg4d.matching.matches import Matches
from ugg4d.matching.patch_tracking import select_grid_points
from ugg4d.matching.view_graph import NO_MATCHES, Edge, ImagePair, MatchStore, ViewGraph
from ugg4d.progress import Progress
from ugg4d.runtime.array_types import Flags, Flow, Indices, Pixels
from ugg4d.runtime.stack import DiskBackedStack
from ugg4d.runtime.subsampling import sample_uniform_indices
from ugg4d.runtime.threads import threaded_map

_MAX_FEATURE_MATCHES = 250  # per pair
_FEATURE_SIGMA = (0.25, 0.04)  # pixels: a constant, and a factor on the feature's diameter
_MIN_TRACKED_FRACTION = 0.15


def build_view_graph(
    chain: FlowChain,
    frame_indices: Indices,
    is_continuous: Flags,
    features: FeatureMatcher,
    feature_pairs: Iterable[ImagePair],
    flow_candidates: Iterable[ImagePair],
    progress: Progress,
) -> ViewGraph:
    """Match `feature_pairs` by features, and consecutive keyframes and `flow_candidates` by optical flow.

    `is_continuous` [K-1] says whether the next keyframe follows each one without a cut.
    """
    index_pairs = {(a, b): features.get_index_pairs(frame_indices[a], frame_indices[b]) for a, b in feature_pairs}
    graph = _build_feature_graph(chain, frame_indices, features, index_pairs)
    store, flow_store = MatchStore(), DiskBackedStack(np.float32)

    def match_by_flow(image_pair: ImagePair) -> Edge | None:
        (a, b), (first, second) = image_pair, frame_indices[list(image_pair)]
        if b == a + 1:
            flows = [chain.compute_flow(first, second), chain.compute_flow(second, first)]
        else:
            flows = list(estimate_bidirectional_flow(chain.views, features, first, second)[0])
        edge = graph.edges.get(image_pair, Edge(NO_MATCHES, NO_MATCHES))
        edge = replace(edge, is_continuous=b == a + 1 and bool(is_continuous[a]))
        tracked, is_reliable = add_flow_matches(graph, image_pair, edge, flows, store, flow_store)
        if is_reliable or (edge.is_continuous and not chain.tracking_lost[first:second].any()):
            return tracked
        if edge.feature_match_count:
            return edge
        return replace(tracked, tracking_lost=True) if edge.is_continuous else None

    candidates = {(keyframe, keyframe + 1) for keyframe in range(len(frame_indices) - 1)} | set(flow_candidates)
    pairs = sorted((a, b) for a, b in candidates if graph.views.get_size(a) == graph.views.get_size(b))
    results = zip(progress.track("matching", threaded_map(match_by_flow, pairs), len(pairs)), pairs, strict=True)
    return replace(graph, edges={**graph.edges, **{image_pair: edge for edge, image_pair in results if edge}})


def add_flow_matches(
    graph: ViewGraph, pair: ImagePair, edge: Edge, flows: Sequence[Flow], store: MatchStore, flow_store: DiskBackedStack
) -> tuple[Edge, bool]:
    """Add the matches tracked along forward and backward `flows` to `edge`, and return whether they exceed chance."""
    points = [graph.points[keyframe] for keyframe in pair]
    tracked = track_points(graph.views, pair, points, flows)
    forward = store.add(tracked.forward.fill_from(edge.forward.load(points[0])))
    backward = store.add(tracked.backward.fill_from(edge.backward.load(points[1])))
    edge = replace(edge, forward=forward, backward=backward, flows=flow_store.extend(flows), tracking_lost=False)
    return edge, tracked.tracked_fraction > _MIN_TRACKED_FRACTION


def _build_feature_graph(
    chain: FlowChain, frame_indices: Indices, features: FeatureMatcher, index_pairs: Mapping[ImagePair, IndexPairs]
) -> ViewGraph:
    views, store = chain.views.take(frame_indices), MatchStore()
    subsampled = {
        pair: indices[sample_uniform_indices(len(indices), _MAX_FEATURE_MATCHES)]
        for pair, indices in index_pairs.items()
    }
    used: list[Indices] = [np.empty(0, int) for _ in frame_indices]
    for pair, indices in subsampled.items():
        for keyframe, feature_indices in zip(pair, indices.T, strict=True):
            used[keyframe] = np.union1d(used[keyframe], feature_indices)

    def gather_points(keyframe: int) -> Pixels:
        grid, selected = select_grid_points(views.grey[keyframe]), used[keyframe]
        return np.vstack([grid, features[frame_indices[keyframe]].points[selected]]) if len(selected) else grid

    def create_matches(keyframe: int, other: int, indices: IndexPairs) -> Matches:
        source, keypoints = points[keyframe], features[frame_indices[other]].keypoints[indices[:, 1]]
        target, sigma = np.zeros_like(source), np.full(len(source), np.inf)
        rows = len(source) - len(used[keyframe]) + np.searchsorted(used[keyframe], indices[:, 0])
        target[rows], sigma[rows] = keypoints[:, :2], _FEATURE_SIGMA[0] + _FEATURE_SIGMA[1] * keypoints[:, 2]
        return Matches.from_points(source, target, sigma)

    points, edges = DiskBackedStack.from_iterable(threaded_map(gather_points, range(len(frame_indices)))), {}
    for (a, b), indices in subsampled.items():
        matches = create_matches(a, b, indices), create_matches(b, a, indices[:, ::-1])
        edges[a, b] = Edge(store.add(matches[0]), store.add(matches[1]), len(index_pairs[a, b]))
    return ViewGraph(frame_indices, views, points, edges)
