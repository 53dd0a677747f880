"""A keyframe's matches in all its targets, in the layout that bundle adjustment reads."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ugg4d.matching.matches import Matches
from ugg4d.runtime.array_types import Float, Indices, Pixels
from ugg4d.runtime.stack import DiskBackedStack, Stack

_SAMPLES_PER_TARGET = 220
_INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class PackedMatches:
    """Points are permuted by `order`: the sample for the Hessian first, and points without a match last."""

    targets: Indices
    match_count: int
    _stored: Stack

    @staticmethod
    def pack(
        matches: Mapping[int, Matches], priors: Float[np.ndarray, "C P"], storage: DiskBackedStack
    ) -> "PackedMatches":
        """`matches` maps each target to the matches of all the keyframe's points. `priors` has a column per point."""
        rows = np.stack([target_matches.rows for target_matches in matches.values()])
        # Importance sampling: precise matches are preferred, every target gets its quota, and weights remove the bias.
        inverse_sigma = np.hypot(rows[..., 2], rows[..., 4])
        per_target = _SAMPLES_PER_TARGET * inverse_sigma / inverse_sigma.sum(1, keepdims=True).clip(1e-9)
        probabilities = per_target.max(0).clip(0, 1)
        sampled = np.arange(len(probabilities)) * _INVERSE_GOLDEN_RATIO % 1 < probabilities
        order = np.argsort((probabilities == 0).view(np.uint8) + ~sampled, kind="stable")
        matched, points = order[: np.count_nonzero(probabilities)], next(iter(matches.values())).source
        stored = [order, rows.take(matched, 1), points[matched], 1 / probabilities[sampled], priors.take(order, 1)]
        return PackedMatches(np.array(list(matches)), int(np.count_nonzero(inverse_sigma)), storage.extend(stored))

    @property
    def order(self) -> Indices:
        return self._stored[0].astype(int)

    @property
    def rows(self) -> Float[np.ndarray, "E N 5"]:
        """The `Matches.rows` of `points` in each target."""
        return self._stored[1]

    @property
    def points(self) -> Pixels:
        """The points with a match in at least one target."""
        return self._stored[2]

    @property
    def sample_weights(self) -> Float[np.ndarray, " S"]:
        return self._stored[3]

    @property
    def priors(self) -> Float[np.ndarray, "C P"]:
        return self._stored[4]

    def read_matched(self) -> tuple[Indices, Float[np.ndarray, "E N 5"]]:
        """Return the indices of `points` among all the keyframe's points, and `rows`."""
        rows = self.rows
        return self.order[: rows.shape[1]], rows

    def unpack(self, points: Pixels) -> dict[int, Matches]:
        point_indices, rows = self.read_matched()
        return {
            target: Matches.from_sparse_rows(points, point_indices, target_rows)
            for target, target_rows in zip(self.targets.tolist(), rows, strict=True)
        }
