"""Reject pairs whose relative motion violates cycle consistency, as repeated structures cause."""

from collections import defaultdict, deque
from collections.abc import Collection, Mapping
from itertools import pairwise

import numpy as np

from ugg4d.geometry.poses import compute_rotation_angle
from ugg4d.matching.graphs import DisjointSets
from ugg4d.matching.view_graph import ImagePair
from ugg4d.sfm.relative_pose import RelativeMotion

_ERROR_NORM = 1.5  # errors along a path are partly correlated: between the L1 and L2 norms
_TOLERANCE_SCALE = 1.5


def select_consistent_pairs(
    motions: Mapping[ImagePair, RelativeMotion], trusted: Collection[ImagePair]
) -> list[ImagePair]:
    """Add pairs greedily, strongest first, if they are consistent with those before. Connectivity is preserved.

    The `trusted` pairs, which must form no cycle, come first. A pair without inliers is kept only for connectivity.
    """
    checker = _CycleChecker(motions)
    triangles = checker.count_consistent_triangles()

    def get_priority(image_pair: ImagePair) -> tuple[bool, float]:
        return image_pair in trusted, np.sqrt(motions[image_pair].inlier_count) * (1 + min(triangles[image_pair], 4))

    kept, components = [], DisjointSets()
    neighbours: dict[int, list[int]] = defaultdict(list)
    for first, second in sorted(motions, key=get_priority, reverse=True):
        if components.merge(first, second) or (
            motions[first, second].inlier_count
            and checker.is_consistent(_find_shortest_path(neighbours, first, second))
        ):
            kept.append((first, second))
            neighbours[first].append(second)
            neighbours[second].append(first)
    return sorted(kept)


class _CycleChecker:
    def __init__(self, motions: Mapping[ImagePair, RelativeMotion]) -> None:
        self._edges: dict[int, dict[int, tuple[np.ndarray, np.ndarray]]] = defaultdict(dict)
        for (first, second), motion in motions.items():
            similarity, tolerance = motion.similarity, motion.tolerance**_ERROR_NORM
            self._edges[first][second] = similarity, tolerance
            self._edges[second][first] = np.linalg.inv(similarity), tolerance

    def count_consistent_triangles(self) -> dict[ImagePair, int]:
        counts: dict[ImagePair, int] = defaultdict(int)
        for a, neighbours in self._edges.items():
            for b in (b for b in neighbours if b > a):
                for c in neighbours.keys() & self._edges[b].keys():
                    if c > b and self.is_consistent([a, b, c]):
                        for image_pair in ((a, b), (a, c), (b, c)):
                            counts[image_pair] += 1
        return counts

    def is_consistent(self, cycle: list[int]) -> bool:
        """Return whether the similarities round `cycle` compose to the identity, within their combined tolerance."""
        total, tolerance, max_distance = np.eye(4), np.zeros(3), 0.0
        for source, target in pairwise([*cycle, cycle[0]]):
            similarity, edge_tolerance = self._edges[source][target]
            total, tolerance = similarity @ total, tolerance + edge_tolerance
            scale = np.linalg.norm(total[0, :3])
            distance = np.linalg.norm(total[:3, 3]) / scale
            max_distance = max(max_distance, float(distance))
        max_angle, max_translation, max_log_scale = _TOLERANCE_SCALE * tolerance ** (1 / _ERROR_NORM)
        return bool(
            np.radians(compute_rotation_angle(total[:3, :3] / scale)) < max_angle
            and abs(np.log(scale)) < max_log_scale
            and distance < max_translation + min(max_angle + max_log_scale, 0.5) * max_distance / 2
        )


def _find_shortest_path(neighbours: Mapping[int, list[int]], start: int, end: int) -> list[int]:
    parents, frontier = {start: start}, deque([start])
    while end not in parents:
        source = frontier.popleft()
        for target in neighbours[source]:
            if target not in parents:
                parents[target] = source
                frontier.append(target)
    path = [end]
    while path[-1] != start:
        path.append(parents[path[-1]])
    return path
