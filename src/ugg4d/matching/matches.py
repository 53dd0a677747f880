"""Point correspondences between two images, with per-match uncertainty."""

from dataclasses import dataclass

import numpy as np

from ugg4d.runtime.array_types import Bool, Float, Indices, Pixels
from ugg4d.runtime.subsampling import sample_uniform_indices


@dataclass(frozen=True)
class Matches:
    """[N,2] pixels in a source image, and their positions in a target image."""

    source: Pixels
    target: Pixels
    whiteners: Float[np.ndarray, "N 3"]
    """(a, b, c), where [[a, b], [0, c]] whitens an error in `target`. Zero marks an invalid match."""

    @staticmethod
    def from_points(source: Pixels, target: Pixels, sigma: float | Float[np.ndarray, " N"] = 1.0) -> "Matches":
        """Create matches with an isotropic standard deviation of `sigma` pixels."""
        inverse_sigma = np.ones(len(source), np.float32) / sigma
        return Matches(source, target, np.outer(inverse_sigma, [1, 0, 1]).astype(np.float32))

    @staticmethod
    def from_sparse_rows(points: Pixels, indices: Indices, rows: Float[np.ndarray, "M 5"]) -> "Matches":
        """Create one match per point. Those at `indices` take `rows`, and the others are invalid."""
        values = np.zeros((len(points), 5), np.float32)
        values[indices] = rows
        return Matches(points, values[:, :2], values[:, 2:])

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: np.ndarray | slice) -> "Matches":
        return Matches(self.source[index], self.target[index], self.whiteners[index])

    def __add__(self, other: "Matches") -> "Matches":
        source, target = np.vstack([self.source, other.source]), np.vstack([self.target, other.target])
        return Matches(source, target, np.vstack([self.whiteners, other.whiteners]))

    @property
    def rows(self) -> Float[np.ndarray, "N 5"]:
        """`target` and `whiteners`, concatenated."""
        return np.hstack([self.target, self.whiteners], dtype=np.float32)

    @property
    def valid(self) -> Bool[np.ndarray, " N"]:
        return self.whiteners[:, 0] > 0

    @property
    def covariances(self) -> Float[np.ndarray, "N 3"]:
        """xx, xy and yy. All matches must be valid."""
        a, b, c = self.whiteners.T
        return np.column_stack([(1 + (b / c) ** 2) / a**2, -b / (a * c**2), 1 / c**2])

    def is_corner(self, sigma: float) -> Bool[np.ndarray, " N"]:
        """Flag the matches localised to `sigma` pixels in both directions, unlike points on a straight edge."""
        a, b, c = self.whiteners.T
        return a * a + b * b + c * c < 2 * (sigma * a * c) ** 2  # the mean of the two variances

    def mask_valid(self, keep: Bool[np.ndarray, " N"]) -> "Matches":
        """Invalidate the matches where `keep` is false."""
        return Matches(self.source, self.target, self.whiteners * keep[:, None])

    def scale_weights(self, factors: Float[np.ndarray, " N"]) -> "Matches":
        """Divide each match's standard deviation by its entry of `factors`. A factor of 0 invalidates it."""
        return Matches(self.source, self.target, self.whiteners * factors[:, None])

    def fill_from(self, other: "Matches") -> "Matches":
        """Replace invalid matches by those of `other`, which has the same source points."""
        valid = self.valid[:, None]
        target = np.where(valid, self.target, other.target)
        return Matches(self.source, target, np.where(valid, self.whiteners, other.whiteners))

    def reverse(self) -> "Matches":
        return Matches(self.target, self.source, self.whiteners)

    def subsample(self, max_count: int) -> "Matches":
        return self[sample_uniform_indices(len(self), max_count)]
