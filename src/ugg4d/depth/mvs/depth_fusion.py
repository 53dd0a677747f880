"""Fuse several views' depth maps in one frame by voting, and fall back on the prior where they disagree."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ugg4d.geometry.projection import EDGE_RATIO, compute_median_depth
from ugg4d.imaging.filters import compute_edge_distances, interpolate_edge_aware
from ugg4d.runtime.array_types import Image, Map
from ugg4d.runtime.kernels import kernel

_TOLERANCE = 0.04
"""The relative difference at which the agreement of two depths reaches 0."""
_FAR_DEPTH = 2.0
"""Beyond this many median depths, the tolerance is a fixed parallax instead."""
_BASE_WEIGHT = 0.1
_HALF_SUPPORT = 0.05
_FILTER_RADIUS = 1 / 40
"""As a fraction of the square root of the frame's area."""


class FusedDepth(NamedTuple):
    depth: Map
    """The mean of the best-supported cluster of depths; 0 where there are none."""
    agreement: Map
    """0 for a single view, and near 1 where several agree."""
    quality: Map
    """The mean match quality of those views, from 0 to 1."""

    @staticmethod
    def from_views(depths: Sequence[Map], qualities: Sequence[Map], weights: Sequence[float]) -> "FusedDepth":
        """`depths` are all reprojected into one camera, with 0 where a view has no depth."""
        disparities = np.stack([(depth > 0) / np.maximum(depth, 1e-20) for depth in depths], -1)
        far = 1 / (_FAR_DEPTH * compute_median_depth(depths[0][::4, ::4]))
        depth, support_count, quality = _vote_depths(disparities, np.stack(qualities, -1), np.array(weights, "f4"), far)
        return FusedDepth(depth, 1 - 1 / np.square(np.maximum(support_count, 1)), quality)

    @property
    def support(self) -> Map:
        return self.agreement * (self.quality + _BASE_WEIGHT) / (1 + _BASE_WEIGHT)

    def fill_from_prior(self, prior: Map, image: Image) -> Map:
        """Return the depth where it has support, and elsewhere `prior`, corrected by offsets on the same surface."""
        measured, support = np.where(self.depth > 0, self.depth, prior), np.square(self.support)
        offsets, fraction = np.log(measured / prior), support / (support + _HALF_SUPPORT**2)
        # A large offset indicates a different surface from the prior's, so it must not correct that one.
        weights = fraction / (1 + np.square(offsets / 0.15))
        distances, radius = compute_edge_distances(image, np.log(prior)), _FILTER_RADIUS * np.sqrt(prior.size)
        interpolated, _ = interpolate_edge_aware(offsets, weights, distances, radius, 0.003)
        return blend_depths(prior * np.exp(interpolated), measured, fraction)


def blend_depths(first: Map, second: Map, fraction: Map) -> Map:
    """Blend in `fraction` of `second`. Across a discontinuity, select one instead, to avoid flying pixels."""
    discontinuous = np.maximum(first, second) > EDGE_RATIO * np.minimum(first, second)
    return np.where(discontinuous, np.where(fraction > 0.5, second, first), first + fraction * (second - first))


@kernel
def _vote_depths(disparities: np.ndarray, qualities: np.ndarray, weights: np.ndarray, far: float) -> np.ndarray:
    """Return [3,H,W]: the best-supported depth, the count of views that agree with it, and their mean quality."""
    height, width, count = disparities.shape
    result = np.zeros((3, height, width), np.float32)
    for y in range(height):
        for x in range(width):
            best_weight = 0.0
            for i in range(count):
                candidate = disparities[y, x, i]
                if candidate == 0:
                    continue
                weight = total = support_count = quality = 0.0
                scale = 1 / (_TOLERANCE * max(candidate, far))
                for j in range(count):
                    other = disparities[y, x, j]
                    similarity = max(1 - ((other - candidate) * scale) ** 2, 0) * (other > 0)
                    vote = similarity * weights[j] * (qualities[y, x, j] + _BASE_WEIGHT)
                    weight, total = weight + vote, total + vote * other
                    support_count, quality = support_count + similarity, quality + similarity * qualities[y, x, j]
                if weight > best_weight:
                    best_weight = weight
                    result[0, y, x], result[1, y, x] = weight / total, support_count
                    result[2, y, x] = quality / support_count
    return result
