"""Detection of 360-degree frames from image content. No pinhole camera describes them."""

import numpy as np

from ugg4d.geometry.projection import make_pixel_centres
from ugg4d.matching.resized_frames import ResizedFrames
from ugg4d.runtime.array_types import Grey
from ugg4d.runtime.errors import create_panorama_error
from ugg4d.runtime.subsampling import sample_uniform_frames

_PROBED_FRAMES = 5
_DARK_LEVEL = 30  # grey levels


def reject_panoramas(views: ResizedFrames) -> None:
    greys = [views.grey[frame] for frame in sample_uniform_frames(list(range(len(views))), _PROBED_FRAMES)]
    for projection, is_projection in (("equirectangular", _is_equirectangular), ("dual fisheye", _is_dual_fisheye)):
        if 2 * sum(map(is_projection, greys)) > len(greys):
            raise create_panorama_error("the input", projection)


def _is_equirectangular(grey: Grey) -> bool:
    """Return whether the left border continues the right one, and the top and bottom rows are nearly constant."""
    image, step = grey[grey.max(1) > _DARK_LEVEL].astype(np.float32), grey.shape[1] // 16  # without black bars
    if len(image) < len(grey) / 2 or image.shape[1] < 1.7 * len(image) or image[:, 0].max() < _DARK_LEVEL:
        return False
    seam, adjacent = (np.abs(image[:, a] - image[:, b]).mean() for a, b in ((0, -1), ([0, -1], [1, -2])))
    # A mirrored or striped image also has equal borders, but its inner columns are equal too.
    inner = np.mean([np.abs(image[:, k * step] - image[:, -1 - k * step]).mean() for k in (1, 2, 3)])
    row_std = image.std(1)
    return bool(seam < 2 * adjacent + 1 and inner > 2 * seam + 2 and row_std[[0, -1]].max() < 0.5 * np.median(row_std))


def _is_dual_fisheye(grey: Grey) -> bool:
    """Return whether two discs lie side by side on black, centred or (on some cameras) at the top."""
    height, width = grey.shape
    x, y = make_pixel_centres((width, height)).transpose(2, 0, 1) / (width / 4)
    for centre_y in (2 * height / width, 1) if 1.7 < width / height < 2.1 else ():
        radius = np.hypot(x % 2 - 1, y - centre_y)
        outside, border = grey[radius > 1.08], grey[(radius > 0.75) & (radius < 0.85)]
        if np.percentile(outside, 95) < _DARK_LEVEL < np.percentile(border, 25):
            return True
    return False
