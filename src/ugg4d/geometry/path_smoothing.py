"""Smooth a camera path over time."""

import numpy as np

from ugg4d.geometry.poses import make_poses, project_to_rotation
from ugg4d.runtime.array_types import Float, Poses, Series

_SUPPORT_SIGMAS = 3


def smooth_series(values: Float[np.ndarray, "T ..."], times: Series, sigma: float, weights: Series) -> np.ndarray:
    """Fit a line to `values` in a Gaussian window about each of the ascending `times`, and evaluate it there.

    Unlike a Gaussian blur, this preserves motion at constant velocity, also at both ends.
    """
    result = np.empty(values.shape)
    starts, stops = np.searchsorted(times, times + _SUPPORT_SIGMAS * sigma * np.array([[-1], [1]]))
    for index, (start, stop) in enumerate(zip(starts, stops, strict=True)):
        offsets = (times[start:stop] - times[index]) / sigma
        # The window falls to 0 at the end of its support, or the result would inherit the noise of the samples there.
        window = (np.exp(-(offsets**2) / 2) - np.exp(-(_SUPPORT_SIGMAS**2) / 2)) * weights[start:stop]
        window /= window.sum()
        mean = window @ offsets
        kernel = window * (1 - mean * (offsets - mean) / (window @ (offsets - mean) ** 2 + 1e-12))
        result[index] = np.tensordot(kernel, values[start:stop], 1)
    return result


def smooth_poses(c2w: Poses, times: Series, sigma: float, weights: Series) -> Poses:
    smooth = smooth_series(c2w, times, sigma, weights)
    return make_poses(project_to_rotation(smooth[:, :3, :3]), smooth[:, :3, 3])
