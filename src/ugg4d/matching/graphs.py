"""Graph algorithms for small graphs. Importing SciPy's versions would take longer than solving a short clip."""

import heapq
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from ugg4d.runtime.array_types import Int, Series


class DisjointSets:
    """Union-find. Every node starts in its own set."""

    def __init__(self) -> None:
        self._parents: dict[int, int] = {}

    def find_root(self, node: int) -> int:
        """Return the lowest node in the set of `node`."""
        while (parent := self._parents.get(node, node)) != node:
            self._parents[node] = node = self._parents.get(parent, parent)
        return node

    def are_connected(self, first: int, second: int) -> bool:
        return self.find_root(first) == self.find_root(second)

    def merge(self, first: int, second: int) -> bool:
        """Merge the sets of two nodes, and return whether they were distinct."""
        low, high = sorted((self.find_root(first), self.find_root(second)))
        self._parents[high] = low
        return low != high


def find_spanning_tree(edges: Int[np.ndarray, "N 2"], costs: Series, root: int) -> dict[int, int]:
    """Map each node of `root`'s component, except `root`, to its minimum-spanning-tree parent, depth first."""
    components, neighbours = DisjointSets(), defaultdict(list)
    for first, second in edges[np.argsort(costs, kind="stable")].tolist():
        if components.merge(first, second):
            neighbours[first].append(second)
            neighbours[second].append(first)
    parents, stack = {}, [(child, root) for child in neighbours[root]]
    while stack:
        node, parents[node] = stack.pop()
        stack += [(child, node) for child in neighbours[node] if child != parents[node]]
    return parents


def cluster_by_affinity(affinities: Mapping[tuple[int, int], float], min_affinity: float) -> list[tuple[int, int]]:
    """Return the node pairs that greedy additive edge contraction merges.

    The two clusters with the largest sum of `affinities` between them merge, while it is at least `min_affinity`.
    """
    neighbours: dict[int, dict[int, float]] = defaultdict(dict)
    for (first, second), affinity in affinities.items():
        neighbours[first][second] = neighbours[second][first] = affinity
    queue, merges = sorted((-affinity, *pair) for pair, affinity in affinities.items()), []
    while queue and -queue[0][0] >= min_affinity:
        negated, *pair = heapq.heappop(queue)
        removed, kept = sorted(pair, key=lambda node: len(neighbours[node]))
        if neighbours[kept].get(removed) != -negated:  # an earlier merge changed or removed this edge
            continue
        merges.append((kept, removed))
        for other, affinity in neighbours.pop(removed).items():
            del neighbours[other][removed]
            if other != kept:
                neighbours[kept][other] = neighbours[other][kept] = neighbours[kept].get(other, 0) + affinity
                heapq.heappush(queue, (-neighbours[kept][other], kept, other))
    return merges
