"""Encodings of unbounded depth as network outputs, and their inverses."""

import numpy as np

from ugg4d.runtime.array_types import Float
from ugg4d.runtime.arrays import Array, get_namespace, to_numpy

HORIZON = 30.0
"""The maximum decoded depth, in median depths. Beyond it the encoding is so flat that noise dominates."""

_MARGIN = 1e-3
_SATURATION_DEPTH = 20.0


def encode_depth(depth: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Map `depth`, in the clip's length unit, to 1 at the camera and -1 for infinite or unknown depth."""
    xp = get_namespace(depth)
    return xp.where(xp.isfinite(depth) & (depth > 0), 2 / (1 + depth) - 1, -1)


def decode_depth(code: Float[Array, "*shape"], far_percentile: float | None = None) -> Float[Array, "*shape"]:
    """Invert `encode_depth`. The farthest `far_percentile` percent are clamped to one depth."""
    disparity = (code + 1) / 2
    floor = _MARGIN
    if far_percentile is not None and len(finite := disparity[disparity > 0]):
        floor = max(floor, float(np.percentile(to_numpy(finite), far_percentile)))
    return 1 / disparity.clip(floor, 1 - _MARGIN) - 1


def encode_log_depth(depth: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return the logarithm of `depth` (in median depths), saturating at `_SATURATION_DEPTH`. Depth 0 is sky."""
    xp = get_namespace(depth)
    return -xp.log(1 / xp.where(depth > 0, depth, np.inf) + 1 / _SATURATION_DEPTH)


def decode_log_depth(code: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Invert `encode_log_depth`, up to `HORIZON`."""
    return 1 / (get_namespace(code).exp(-code) - 1 / _SATURATION_DEPTH).clip(min=1 / HORIZON)
