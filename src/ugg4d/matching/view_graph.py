"""The view graph: keyframes as nodes, and edges that hold the matches and flow of overlapping pairs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ugg4d.matching.matches import Matches
from ugg4d.matching.resized_frames import ResizedFrames
from ugg4d.runtime.array_types import Float, Indices, Pixels
from ugg4d.runtime.stack import DiskBackedStack, Stack

type ImagePair = tuple[int, int]
"""Two keyframe indices, in ascending order."""


class MatchStore:
    """Disk-backed storage for matches. Only valid ones are stored."""

    def __init__(self) -> None:
        self._rows = DiskBackedStack(np.float32)

    def add(self, matches: Matches) -> "StoredMatches":
        valid = np.flatnonzero(matches.valid)
        index = self._rows.append(np.column_stack([valid, matches[valid].rows]))
        return StoredMatches(self._rows, index, len(valid))


@dataclass(frozen=True)
class StoredMatches:
    rows: Stack
    index: int
    count: int

    def load(self, points: Pixels) -> Matches:
        """Return one match for each of the source keyframe's `points`."""
        rows = self.rows[self.index]
        return Matches.from_sparse_rows(points, rows[:, 0].astype(int), rows[:, 1:])


NO_MATCHES = StoredMatches(Stack.wrap([np.empty((0, 6), np.float32)]), 0, 0)


@dataclass(frozen=True)
class Edge:
    forward: StoredMatches
    """Matches from the earlier keyframe's points to the later keyframe."""
    backward: StoredMatches
    feature_match_count: int = 0
    """The number of geometrically verified feature matches."""
    flows: Stack | None = None
    """[2,h,w,2]: forward and backward flow, if flow links the pair."""
    is_continuous: bool = False
    """Whether the keyframes are consecutive in a video without a cut, and so linked regardless of matches."""
    tracking_lost: bool = False
    """Whether flow tracking failed between the keyframes, so that its matches may be outliers."""


@dataclass(frozen=True)
class ViewGraph:
    frame_indices: Indices
    """Each keyframe's index in the flow chain."""
    views: ResizedFrames
    points: Stack
    """[K,P,2] at working size: one point per grid cell, in raster order, followed by the matched features."""
    edges: Mapping[ImagePair, Edge]

    def __len__(self) -> int:
        return len(self.frame_indices)

    @cached_property
    def neighbours(self) -> list[list[int]]:
        neighbours: list[list[int]] = [[] for _ in self.frame_indices]
        for first, second in sorted(self.edges):
            neighbours[first].append(second)
            neighbours[second].append(first)
        return neighbours

    def get_edge(self, keyframe: int, other: int) -> Edge:
        return self.edges[min(keyframe, other), max(keyframe, other)]

    def is_continuous(self, first: int, last: int) -> bool:
        """Whether video runs without a cut between keyframes `first` and `last`, given in either order."""
        edges = (self.edges.get((keyframe, keyframe + 1)) for keyframe in range(min(first, last), max(first, last)))
        return all(edge is not None and edge.is_continuous for edge in edges)

    def get_matches(self, keyframe: int, other: int) -> Matches:
        """Return one match in `other` for each of `keyframe`'s points."""
        edge = self.get_edge(keyframe, other)
        return (edge.forward if keyframe < other else edge.backward).load(self.points[keyframe])

    def get_flow_neighbours(self, keyframe: int) -> list[int]:
        """Return the keyframes that valid flow links to `keyframe`."""
        edges = ((other, self.get_edge(keyframe, other)) for other in self.neighbours[keyframe])
        return [other for other, edge in edges if edge.flows is not None and not edge.tracking_lost]

    def get_flows(self, keyframe: int, other: int) -> Float[np.ndarray, "2 h w 2"]:
        """Return the flow from `keyframe` to `other`, and the reverse flow."""
        flows = self.get_edge(keyframe, other).flows
        assert flows is not None
        return flows[:: 1 if keyframe < other else -1]

    def select_edges(self, pairs: Iterable[ImagePair]) -> "ViewGraph":
        return replace(self, edges={image_pair: self.edges[image_pair] for image_pair in pairs})

    def take(self, keyframes: Indices) -> "ViewGraph":
        """Return the subgraph of `keyframes`, which must be in ascending order."""
        new_indices = {keyframe: index for index, keyframe in enumerate(keyframes.tolist())}
        edges = {
            (index, new_indices[other]): self.edges[keyframe, other]
            for keyframe, index in new_indices.items()
            for other in self.neighbours[keyframe]
            if other > keyframe and other in new_indices
        }
        return ViewGraph(self.frame_indices[keyframes], self.views.take(keyframes), self.points.take(keyframes), edges)
