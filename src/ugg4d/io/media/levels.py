"""Conversion of images with more than 8 bits to 8, with one range of values for a whole clip."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from threading import Lock

import numpy as np

from ugg4d.runtime.array_types import Image
from ugg4d.runtime.subsampling import sample_uniform_indices

type LevelRange = tuple[float, float]
"""The values that become black and white."""
type RangeGetter = Callable[[], LevelRange | None]

MAX_SAMPLED_FRAMES = 12
_MAX_VALUES_PER_FRAME = 50_000
_CLIPPED_FRACTION = 0.002  # at each end, so that dead and hot pixels do not set the range


def measure_level_range(frames: Iterable[np.ndarray | None]) -> LevelRange | None:
    """Return the range that `frames` occupy, or None if that is at least half of their type's nominal range.

    Thermal cameras and 10-bit or 12-bit sensors fill only a small part of a 16-bit file's range.
    """
    samples, nominal_white = [np.empty(0)], 1
    for frame in (frame for frame in frames if frame is not None):
        nominal_white, step = _get_nominal_white(frame), int((frame.size / _MAX_VALUES_PER_FRAME) ** 0.5) + 1
        values = frame[::step, ::step].ravel()
        # Padding and invalid pixels are stored as the type's extremes.
        samples.append(values[np.isfinite(values) & (values != 0) & (values != nominal_white)])
    if not len(values := np.concatenate(samples)):
        return None
    low, high = np.quantile(values, [_CLIPPED_FRACTION, 1 - _CLIPPED_FRACTION]).tolist()
    is_full_range = high - low >= nominal_white / 2 and low >= 0 and np.median(values) <= nominal_white
    return None if is_full_range or low == high else (low, high)


def create_range_getter[Item](items: Sequence[Item], read: Callable[[Item], np.ndarray | None]) -> RangeGetter:
    """Return a function that measures a sample of `items` at its first call. `read` gives None for an 8-bit item."""
    lock = Lock()
    measure = cache(
        lambda: measure_level_range(read(items[i]) for i in sample_uniform_indices(len(items), MAX_SAMPLED_FRAMES))
    )

    def get_range() -> LevelRange | None:
        with lock:
            return measure()

    return get_range


def convert_to_8_bits(levels: np.ndarray, level_range: LevelRange | None) -> Image:
    """Map `level_range`, by default the nominal range of the type of `levels`, to 0 to 255. The shape is kept."""
    low, high = level_range or (0, _get_nominal_white(levels))
    scaled = (levels.astype(np.float32) - low) * (255 / (high - low))
    return np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8)


def _get_nominal_white(levels: np.ndarray) -> int:
    return 1 if levels.dtype.kind == "f" else 65535
