import numpy as np
import pytest
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ugg4d.runtime.components import find_connected_components


@pytest.mark.parametrize("edge_count", [0, 1, 100, 250, 1000])
def test_labels_match_scipy(edge_count):
    edges = np.random.default_rng(edge_count).integers(0, 300, (edge_count, 2))
    graph = coo_array((np.ones(edge_count), tuple(edges.T)), (300, 300))
    np.testing.assert_array_equal(find_connected_components(300, edges), connected_components(graph, directed=False)[1])
