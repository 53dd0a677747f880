"""Scores for how well each candidate's depth explains the parallax between two frames."""

from collections.abc import Sequence

import numpy as np

from ugg4d.matching.matches import Matches
from ugg4d.matching.two_view import MIN_TWO_VIEW_MATCHES, TwoView, decompose_flow
from ugg4d.runtime.array_types import Float
from ugg4d.search.appearance import Difference

type Scores = Float[np.ndarray, " C"]
type Residuals = Float[np.ndarray, "C R"]
"""The R mean residuals of each of C candidates, on one frame pair."""

_MIN_PARALLAX = 0.5  # pixels


def compute_depth_residuals(
    matches: Matches,
    weight: Float[np.ndarray, " N"],
    depth: Float[np.ndarray, "C N"],
    reference: TwoView,
    differences: Sequence[Difference] = (),
) -> Residuals | None:
    """Return the parallax residual, then each of `differences`; None if too few pixels are informative.

    All candidates use the `reference` pose: with their own poses, pose and depth errors could cancel.
    """
    at_infinity, derivative = decompose_flow(matches, reference)
    sensitivity = np.maximum(np.linalg.norm(derivative, axis=1), 1e-9)
    direction, parallax = derivative / sensitivity[:, None], matches.target - at_infinity
    along = (parallax * direction).sum(1)
    across = np.linalg.norm(parallax - along[:, None] * direction, axis=1)
    usable = (across <= np.percentile(across, 80)) & (depth > 0).all(0) & (weight > 0)
    if usable.sum() < MIN_TWO_VIEW_MATCHES:
        return None

    source, at_infinity, direction = matches.source[usable], at_infinity[usable], direction[usable]
    along, sensitivity, weight = along[usable], sensitivity[usable], weight[usable]
    residuals = []
    for inverse_depth in 1 / depth[:, usable]:
        basis = np.stack([inverse_depth / np.median(inverse_depth) * sensitivity, sensitivity], 1)
        # Depth has an unknown scale, so a first fit is needed to find the pixels with enough parallax.
        informative = np.abs(_fit_least_squares(basis, along, weight)) > _MIN_PARALLAX
        if informative.sum() < MIN_TWO_VIEW_MATCHES:
            return None
        predicted = _fit_least_squares(basis, along, weight * informative)
        warped = at_infinity + predicted[:, None] * direction
        errors = [np.abs(along - predicted), *(difference(source, warped) for difference in differences)]
        residuals.append(np.average(errors, axis=1, weights=weight * informative))
    return np.array(residuals)


def rank_across_pairs(pairs: Sequence[Residuals]) -> Scores:
    """Return each candidate's mean rank, from 0 to 1, weighting each pair by its interquartile range."""
    z_scores = np.array([((r - r.mean(0)) / (r.std(0) + 1e-12)).mean(1) for r in pairs])
    ranks = (np.sign(z_scores[:, :, None] - z_scores[:, None]).sum(2) / max(z_scores.shape[1] - 1, 1) + 1) / 2
    lower, upper = np.percentile(z_scores, [25, 75], axis=1)
    return np.average(ranks, axis=0, weights=upper - lower + 1e-12)


def _fit_least_squares(basis: Float[np.ndarray, "N 2"], values: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return the weighted least-squares approximation of `values` in `basis`."""
    weighted = basis.T * weight
    return basis @ np.linalg.lstsq(weighted @ basis, weighted @ values, rcond=None)[0]
