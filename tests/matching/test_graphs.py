import numpy as np
import pytest
from scipy.sparse import coo_array, csgraph

from ugg4d.matching.graphs import cluster_by_affinity, find_spanning_tree
from ugg4d.runtime.components import find_connected_components


@pytest.mark.parametrize("seed", range(8))
def test_components_and_spanning_tree_match_scipy(seed):
    rng = np.random.default_rng(seed)
    pairs = np.unique(np.sort(rng.integers(0, 40, (10 * seed + 10, 2)), 1), axis=0)
    costs = rng.uniform(1, 2, len(pairs))
    graph = coo_array((costs, pairs.T), (40, 40))
    components = find_connected_components(40, pairs)
    np.testing.assert_array_equal(components, csgraph.connected_components(graph, directed=False)[1])

    root = pairs[0, 0]
    parents, tree = find_spanning_tree(pairs, costs, root), csgraph.minimum_spanning_tree(graph).nonzero()
    expected = {frozenset(edge) for edge in zip(*tree, strict=True) if components[edge[0]] == components[root]}
    assert set(map(frozenset, parents.items())) == expected
    path = [root]
    for node, parent in parents.items():  # depth first: each parent is on the path to the previous node
        path = [*path[: path.index(parent) + 1], node]


@pytest.mark.parametrize(("repulsion", "expected"), [(-1, [0, 0, 0, 0]), (-3, [0, 0, 1, 1])])
def test_clusters_merge_by_the_sum_of_their_affinities(repulsion, expected):
    merges = cluster_by_affinity({(0, 1): 5, (2, 3): 4, (1, 2): 2, (0, 3): repulsion}, 0)
    assert find_connected_components(4, np.array(merges)).tolist() == expected
