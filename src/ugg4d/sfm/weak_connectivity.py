"""Find groups of keyframes that are internally consistent, but joined to the rest by a weak or disputed cut.

Every camera of such a group fits its own matches, so only the edges across the cut reveal an error.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations

import numpy as np

from ugg4d.matching.graphs import find_spanning_tree
from ugg4d.matching.view_graph import ImagePair
from ugg4d.runtime.array_types import Flags, Float, Indices
from ugg4d.runtime.components import find_connected_components

MIN_EDGE_INLIERS = 20
"""The inlier count at which an edge connects its two keyframes."""

_MIN_SHARED_FRACTION, _MIN_SHARED_POINTS = 0.1, 4  # inliers common to two edges: of the weaker edge's; in total
_MAX_OPPOSITION_RATIO = 0.25  # contradicting matches per supporting match, across a cut


def find_weakly_connected_keyframes(targets: Sequence[Indices], shared: Sequence[Float[np.ndarray, "E E"]]) -> Flags:
    """Return the mask of keyframes outside the largest rigid component.

    `shared` counts each keyframe's points that are inliers in both of two `targets`, and on its diagonal in one.
    Two edges are rigidly connected if they share points or close a triangle. Otherwise only the predicted depth
    relates their baselines, and they may have been fitted to different objects.
    """
    edges = [[frozenset((keyframe, other)) for other in others.tolist()] for keyframe, others in enumerate(targets)]
    edge_indices: dict[frozenset[int], int] = {}
    for keyframe_edges, counts in zip(edges, shared, strict=True):
        for index in np.flatnonzero(counts.diagonal() >= MIN_EDGE_INLIERS):
            edge_indices.setdefault(keyframe_edges[index], len(edge_indices))
    rigid = []
    for keyframe_edges, counts in zip(edges, shared, strict=True):
        min_counts = np.minimum.outer(counts.diagonal(), counts.diagonal())
        sharing = counts >= (_MIN_SHARED_FRACTION * min_counts).clip(_MIN_SHARED_POINTS, MIN_EDGE_INLIERS)
        for (i, first), (j, second) in combinations(enumerate(keyframe_edges), 2):
            if first in edge_indices and second in edge_indices and (sharing[i, j] or first ^ second in edge_indices):
                rigid.append((edge_indices[first], edge_indices[second]))
    components: dict[int, set[int]] = defaultdict(set)
    for edge, label in zip(edge_indices, find_connected_components(len(edge_indices), np.array(rigid)), strict=True):
        components[label] |= edge
    largest = max([set[int](), *components.values()], key=len)
    return ~np.isin(np.arange(len(targets)), list(largest))


def find_disputed_keyframes(
    count: int,
    support: Mapping[ImagePair, int],
    opposition: Mapping[ImagePair, int],
    score_pairs: Callable[[list[ImagePair]], float],
) -> Flags:
    """Return the mask of keyframes on the smaller side of a cut with too much `opposition` for its `support`.

    Both count matches. A consistent group is a subtree of the maximum spanning tree, so only those cuts are tested.
    A repeated structure causes opposition too, so `score_pairs`, the evidence that pairs are true, must reach the same
    ratio.
    """
    disputed = np.zeros(count, bool)
    if not (support and opposition):
        return disputed
    image_pairs, weights = np.array([*support, *opposition]), np.array([*support.values(), *opposition.values()])
    is_opposing = np.arange(len(image_pairs)) >= len(support)
    components = find_connected_components(count, image_pairs[~is_opposing])
    root = int((components == np.bincount(components).argmax()).argmax())
    parents = find_spanning_tree(image_pairs[~is_opposing], -weights[~is_opposing], root)
    order, ranks, sizes = [root, *parents], np.full(count, -1), np.ones(count, int)
    ranks[order] = np.arange(len(order))
    for keyframe in reversed(parents):
        sizes[parents[keyframe]] += sizes[keyframe]
    weights *= (ranks[image_pairs] >= 0).all(1)

    def get_subtree(keyframe: int) -> Flags:
        return (ranks >= ranks[keyframe]) & (ranks < ranks[keyframe] + sizes[keyframe])

    def find_cut_edges(keyframe: int) -> Flags:
        return get_subtree(keyframe)[image_pairs].sum(1) == 1

    def compute_opposition_ratio(keyframe: int) -> float:
        supporting, opposing = np.bincount(is_opposing, weights * find_cut_edges(keyframe), 2)
        return opposing / supporting if opposing > MIN_EDGE_INLIERS else 0.0

    # One wrong cut explains all the opposition across it, so that is removed before the next is tested.
    while compute_opposition_ratio(keyframe := max(order[1:], key=compute_opposition_ratio)) > _MAX_OPPOSITION_RATIO:
        cut = find_cut_edges(keyframe) & (weights > 0)
        opposing, supporting = (
            score_pairs(list(map(tuple, image_pairs[cut & side].tolist()))) for side in (is_opposing, ~is_opposing)
        )
        if opposing >= _MAX_OPPOSITION_RATIO * supporting:
            disputed |= get_subtree(keyframe) if 2 * sizes[keyframe] <= len(order) else ~get_subtree(keyframe)
        weights[is_opposing & cut] = 0
    return disputed
