import numpy as np
import pytest

from tests.sfm.synthetic import SIZE, make_synthetic_problem, replace_matches
from ugg4d.matching.matches import Matches
from ugg4d.sfm.pair_voting import NO_VOTES, count_cell_votes, filter_outvoted_pairs

SIZES = np.array([SIZE, SIZE])
MINORITY_PAIR = (2, 3)
BACKGROUND_HEIGHT = 150  # on a boundary between cells


@pytest.fixture(scope="module")
def graph():
    """Every point matches its own position, so that it lies in the same cell of both images."""
    problem = make_synthetic_problem(6, point_count=3000)[0]
    return replace_matches(
        problem, lambda _, __, matches: Matches.from_points(matches.source, matches.source), problem.graph.edges
    ).graph


def count_votes(graph, background_pairs):
    """The inliers are the top half of the image for `background_pairs`, and the bottom half for the others."""
    votes = {}
    for pair in graph.edges:
        matches = graph.get_matches(*pair)
        is_background = matches.source[:, 1] < BACKGROUND_HEIGHT
        votes[pair] = count_cell_votes(matches, is_background == (pair in background_pairs), SIZES)
    return votes


def test_cell_votes_are_inliers_minus_outliers_at_each_image_size():
    source = np.array([[1, 1], [2, 2], [3, 3], [4, 4], [400, 300]], np.float32)
    matches = Matches.from_points(source, np.full_like(source, 60))
    votes = count_cell_votes(matches, np.array([True, True, True, False, False]), np.array([SIZE, (160, 320)]))
    expected = np.zeros((2, 16, 16), int)
    expected[0, 0, 0], expected[0, 15, 15], expected[1, 3, 6] = 2, -1, 1
    np.testing.assert_array_equal(votes.reshape(2, 16, 16), expected)


def test_outvoted_pair_loses_its_matches_in_rejected_cells_in_both_directions(graph):
    filtered = filter_outvoted_pairs(graph, count_votes(graph, [MINORITY_PAIR]), graph.edges)
    assert list(filtered) == [MINORITY_PAIR]
    edge = filtered[MINORITY_PAIR]
    for stored, keyframe in zip((edge.forward, edge.backward), MINORITY_PAIR, strict=True):
        points = graph.points[keyframe]
        np.testing.assert_array_equal(stored.load(points).valid, points[:, 1] >= BACKGROUND_HEIGHT)


def test_pairs_that_agree_are_not_filtered(graph):
    assert filter_outvoted_pairs(graph, count_votes(graph, []), graph.edges) == {}


def test_only_voters_can_outvote_a_pair(graph):
    votes = count_votes(graph, [MINORITY_PAIR])
    assert MINORITY_PAIR not in filter_outvoted_pairs(graph, votes, [MINORITY_PAIR])
    assert MINORITY_PAIR in filter_outvoted_pairs(graph, votes, set(graph.edges) - {MINORITY_PAIR})


def test_pair_without_votes_is_not_filtered(graph):
    votes = count_votes(graph, []) | {MINORITY_PAIR: NO_VOTES}
    assert filter_outvoted_pairs(graph, votes, graph.edges) == {}
