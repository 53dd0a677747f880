"""Vote on which cells of each image belong to the rigid scene, over all the pairs that contain the image.

A single pair fits whichever motion has most matches, even a turntable's background or a moving object. The other
pairs of its two keyframes then have outliers in those cells, and outvote it.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from ugg4d.matching.matches import Matches
from ugg4d.matching.view_graph import Edge, ImagePair, MatchStore, ViewGraph
from ugg4d.runtime.array_types import Flags, Indices, Int, Sizes

type CellVotes = Int[np.ndarray, "2 cells"]
"""Inliers minus outliers of a pair's motion, in each grid cell of its two images."""

_GRID_SIZE = 16  # cells per side
NO_VOTES = np.zeros((2, _GRID_SIZE**2), np.int16)
_MIN_VOTE_MARGIN = 2  # a single match is not significant


def count_cell_votes(matches: Matches, inlier_mask: Flags, sizes: Sizes) -> CellVotes:
    signs = 2.0 * inlier_mask - 1
    counts = [np.bincount(cells, signs, _GRID_SIZE**2) for cells in _compute_cell_indices(matches, sizes)]
    return np.array(counts, np.int16)


def filter_outvoted_pairs(
    graph: ViewGraph, votes: Mapping[ImagePair, CellVotes], voters: Iterable[ImagePair]
) -> dict[ImagePair, Edge]:
    """Return the pairs whose inliers lie in cells that the other `voters` reject, without their matches there."""
    totals, voter_set = np.zeros((len(graph), _GRID_SIZE**2), int), set(voters)
    for pair in voter_set:
        totals[list(pair)] += votes[pair]
    filtered, store = {}, MatchStore()
    for pair, pair_votes in votes.items():
        other_votes, support = totals[list(pair)] - pair_votes * (pair in voter_set), pair_votes.clip(0)
        rejected = support[other_votes <= -_MIN_VOTE_MARGIN].sum()
        if rejected <= max(support[other_votes >= _MIN_VOTE_MARGIN].sum(), support.sum() / 3):
            continue
        stored = []
        for direction in (1, -1):
            matches = graph.get_matches(*pair[::direction])
            cells = _compute_cell_indices(matches, graph.views.sizes[list(pair[::direction])])
            match_votes = np.take_along_axis(other_votes[::direction], cells, 1).sum(0)
            stored.append(store.add(matches.mask_valid(match_votes >= 0)))
        filtered[pair] = replace(graph.edges[pair], forward=stored[0], backward=stored[1])
    return filtered


def _compute_cell_indices(matches: Matches, sizes: Sizes) -> Indices:
    """Return [2,N]: each match's grid cell in the source image and in the target image."""
    positions = np.stack([matches.source, matches.target]) / sizes[:, None]
    return (positions * _GRID_SIZE).astype(int).clip(0, _GRID_SIZE - 1) @ (1, _GRID_SIZE)
