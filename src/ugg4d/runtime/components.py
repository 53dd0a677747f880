"""Connected components in NumPy. Importing SciPy's version takes longer than solving a short clip."""

import numpy as np

from ugg4d.runtime.array_types import Indices


def find_connected_components(node_count: int, edges: np.ndarray) -> Indices:
    """Return each node's component label, given [N,2] `edges`. Components are numbered by their lowest node."""
    roots = np.arange(node_count)
    first, second = np.reshape(edges, (-1, 2)).astype(int).T
    while len(first):
        np.minimum.at(roots, np.maximum(first, second), np.minimum(first, second))
        while (roots != (grandparents := roots[roots])).any():
            roots = grandparents
        first, second = roots[first], roots[second]
        first, second = first[crossing := first != second], second[crossing]
    return (np.cumsum(roots == np.arange(node_count)) - 1)[roots]
