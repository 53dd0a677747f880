"""Metric scale and the up direction, from aligning a shot's camera centres to its GPS fixes."""

from dataclasses import dataclass

import numpy as np

from ugg4d.geometry.alignment import Similarity, align_points
from ugg4d.geometry.gravity_alignment import Direction
from ugg4d.runtime.array_types import Points

_MIN_FIXES = 5
_MIN_SIGMA = 2.0
"""Metres. A receiver's error drifts slowly, so the residuals of a fit underestimate it."""
_MIN_SIGNAL_TO_NOISE = 5.0
_RANSAC_ITERATIONS = 60


@dataclass(frozen=True)
class GpsFit:
    scale: float
    up: Direction | None
    """None if the fixes lie along a line, or have no altitudes."""
    up_degrees: float
    """The uncertainty of `up`."""


def fit_gps(centres: Points, offsets: Points, up: Direction | None = None) -> GpsFit | None:
    """Return None unless the extent of `offsets` [N,3], which may be NaN, is far larger than the residuals.

    With `up`, only horizontal positions are compared, as altitudes are often missing or inaccurate.
    """
    if up is not None:
        centres, offsets = centres - np.outer(centres @ up, up), np.pad(offsets[:, :2], ((0, 0), (0, 1)))
    known = np.flatnonzero(np.isfinite(offsets).all(1))
    # A receiver repeats its last fix until it has a new one.
    known = known[np.unique(offsets[known], axis=0, return_index=True)[1]]
    centres, offsets = centres[known], offsets[known]
    if len(known) < _MIN_FIXES:
        return None

    def compute_residuals(fit: Similarity) -> np.ndarray:
        return np.linalg.norm(fit.transform_points(centres) - offsets, axis=1)

    triples = np.random.default_rng(0).random((_RANSAC_ITERATIONS, len(known))).argsort()[:, :3]
    candidates = (compute_residuals(align_points(centres[triple], offsets[triple])) for triple in triples)
    residuals = min(candidates, key=lambda candidate: np.quantile(candidate, 0.7))
    inliers = residuals <= 3 * max(np.quantile(residuals, 0.7), _MIN_SIGMA)
    fit, count = align_points(centres[inliers], offsets[inliers]), int(inliers.sum())
    if count < _MIN_FIXES:
        return None
    # The similarity has seven degrees of freedom, and a fix three.
    sigma = max(float(np.sqrt(np.square(compute_residuals(fit)[inliers]).sum() / (count - 7 / 3))), _MIN_SIGMA)
    # The median is used so that one distant photo cannot set the scale alone.
    centred = centres[inliers] - np.median(centres[inliers], axis=0)
    if fit.scale * np.median(np.linalg.norm(centred, axis=1)) < _MIN_SIGNAL_TO_NOISE * sigma:
        return None
    width = fit.scale * np.linalg.svd(centres[inliers] - centres[inliers].mean(0), compute_uv=False)[1] / count**0.5
    determines_up = up is None and width > _MIN_SIGNAL_TO_NOISE * sigma and np.ptp(offsets[inliers, 2]) > 0
    degrees = float(np.degrees(np.arctan2(sigma, width * count**0.5 / 2)))
    return GpsFit(fit.scale, fit.rotation[2] if determines_up else None, degrees)
