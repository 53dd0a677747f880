"""Detection of letterbox and pillarbox bars."""

import numpy as np

from ugg4d.runtime.array_types import Mask, UInt8

type GreyFrames = UInt8[np.ndarray, "N H W"]

BLACK_LEVEL = 32
"""Grey levels below this count as black."""

_FLAT_TOLERANCE = 3  # grey levels
_MIN_BAR_PIXELS, _MAX_BAR_FRACTION = 3, 0.45  # in pixels, and as a fraction of the frame's side


def find_letterbox_mask(greys: GreyFrames) -> Mask:
    top, bottom = _measure_bar_pair(greys)
    left, right = _measure_bar_pair(greys[:, top : greys.shape[1] - bottom].swapaxes(1, 2))
    _, height, width = greys.shape
    bars = np.ones((height, width), bool)
    bars[top : height - bottom, left : width - right] = False
    return bars


def _measure_bar_pair(greys: GreyFrames) -> tuple[int, int]:
    """Return the heights of the top and bottom bars. Bars that are not black must match in height and level."""
    levels = [float(np.median(greys[:, row])) for row in (0, -1)]
    heights = [_measure_bar_height(greys[:, ::step], level) for step, level in zip((1, -1), levels, strict=True)]
    symmetric = abs(heights[0] - heights[1]) <= 1 and abs(levels[0] - levels[1]) <= _FLAT_TOLERANCE
    return heights[0] * (symmetric or levels[0] < BLACK_LEVEL), heights[1] * (symmetric or levels[1] < BLACK_LEVEL)


def _measure_bar_height(greys: GreyFrames, level: float) -> int:
    """Measure the top bar: rows at `level`, apart from text, that end in a straight line, unlike a dark backdrop."""
    rows = greys[:, : int(_MAX_BAR_FRACTION * greys.shape[1])]
    flat = (np.abs(rows - np.float32(level)).mean(0) < _FLAT_TOLERANCE).mean(1)
    running_mean = flat.cumsum() / np.arange(1, len(flat) + 1)
    boundaries = np.flatnonzero(
        (flat[:-3] > 0.95) & (running_mean[:-3] > 0.7) & (flat[1:-2] <= 0.95) & (flat[3:] < 0.25)
    )
    if not len(boundaries) or boundaries[-1] + 1 < _MIN_BAR_PIXELS:
        return 0
    return int(boundaries[-1] + 1 + (flat[boundaries[-1] + 1] > 0.25))
