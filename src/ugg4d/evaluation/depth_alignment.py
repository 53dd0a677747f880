"""Exact least-absolute-deviation (L1) alignment of predicted depth to the ground truth."""

import numpy as np

from ugg4d.runtime.array_types import Float

type Values = Float[np.ndarray, " N"]

_BISECTION_STEPS = 48


def fit_scale(predicted: Values, truth: Values) -> float:
    """Minimise the sum of |scale * predicted - truth|. `predicted` must be positive."""
    return float(np.quantile(truth / predicted, 0.5, weights=predicted, method="inverted_cdf"))


def fit_scale_and_shift(predicted: Values, truth: Values) -> tuple[float, float]:
    """Minimise the sum of |scale * predicted + shift - truth|.

    A point far from the line affects the optimum only through the sign of its residual. So fit an initial line to a
    subsample, then solve for the points in a band around it. If no other residual changes sign, the result is
    optimal for all points (Portnoy and Koenker 1997).
    """
    stride = max(1, int(len(truth) ** (1 / 3)))
    sample = predicted[::stride].astype(float), truth[::stride].astype(float)
    scale, shift = _bisect_slope(*sample)
    # The line's uncertainty grows with the distance from the mean of `predicted`.
    uncertainty = np.abs(predicted - sample[0].mean().astype(predicted.dtype)) + float(sample[0].std() + 1e-12)
    residual = (truth - (scale * predicted + shift)) / uncertainty
    band_fraction = 2 / np.sqrt(len(sample[0]))
    while band_fraction < 0.5:
        low, high = np.quantile(residual[::stride], [0.5 - band_fraction, 0.5 + band_fraction]).astype(residual.dtype)
        side = (residual > high).view(np.int8) - (residual < low).view(np.int8)
        near = side == 0
        excess_count, excess_x_sum = int(side.sum()), float((side * predicted).sum(dtype=float))
        if abs(excess_count) < near.sum() - 1:
            band = predicted[near].astype(float), truth[near].astype(float)
            scale, shift = _bisect_slope(*band, excess_count, excess_x_sum)
            if (side * (truth - (scale * predicted + shift))).min() >= 0:
                return scale, shift
        band_fraction *= 3
    return _bisect_slope(predicted.astype(float), truth.astype(float))


def _bisect_slope(x: Values, y: Values, excess_count: int = 0, excess_x_sum: float = 0.0) -> tuple[float, float]:
    """Fit an L1 line by bisection on the sign of the convex cost's derivative. For each slope, the shift is a median.

    `excess_count` and `excess_x_sum` are the count and the sum of x of omitted points: above the line minus below it.
    """
    below, odd = divmod(len(x) + excess_count, 2)
    deviation = np.abs(x - np.median(x)).mean()
    high = 4 * float(np.abs(y).mean() / deviation) if deviation else 0.0
    low = -high
    for _ in range(_BISECTION_STEPS):
        scale = (low + high) / 2
        order = np.argpartition(y - scale * x, below)
        ordered = x[order]
        if excess_x_sum + ordered[below + odd :].sum() > ordered[:below].sum():
            low = scale
        else:
            high = scale
    return scale, float(y[order[below]] - scale * x[order[below]])
