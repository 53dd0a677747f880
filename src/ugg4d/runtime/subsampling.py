"""Uniform subsampling and nearest-neighbour lookup along one axis."""

from collections.abc import Sequence

import numpy as np

from ugg4d.runtime.array_types import Flags, Indices, Series


def sample_uniform_frames(frames: Sequence[int], max_count: int) -> list[int]:
    """Return at most `max_count` evenly spaced `frames`, endpoints included. Positions round to nearest."""
    return [frames[round(i)] for i in np.linspace(0, len(frames) - 1, min(max_count, len(frames)))]


def sample_uniform_indices(length: int, max_count: int) -> Indices:
    """Return at most `max_count` evenly spaced indices below `length`, endpoints included. Positions round down."""
    return np.linspace(0, length - 1, min(length, max_count)).astype(int)


def find_nearest_indices(values: Series | Indices, queries: Series | Indices) -> Indices:
    """Return the index in `values` of the nearest value to each of `queries`. Ties go to the smaller value."""
    order = np.argsort(values, kind="stable")
    return order[np.searchsorted(values[order][:-1] / 2 + values[order][1:] / 2, queries)]


def find_nearest_known(is_known: Flags) -> Indices:
    """Return, for each index, the nearest index at which `is_known` is true. At least one must be true."""
    indices = np.flatnonzero(is_known)
    return indices[find_nearest_indices(indices, np.arange(len(is_known)))]


def count_within_radius(flags: Flags, radius: int) -> Indices:
    """Count the true `flags` within `radius` of each index."""
    return np.convolve(flags, np.ones(2 * radius + 1, int))[radius : radius + len(flags)]
