"""Detection of stereoscopic frames, which hold one view for each eye, from image content."""

import cv2
import numpy as np

from ugg4d.matching.optical_flow import compute_dis_flow, find_in_bounds, warp_image
from ugg4d.matching.resized_frames import ResizedFrames
from ugg4d.runtime.array_types import Grey, Map
from ugg4d.runtime.errors import create_stereo_error
from ugg4d.runtime.subsampling import sample_uniform_frames

_PROBED_FRAMES = 7
_FLAT_TOLERANCE = 3  # grey levels
_SEAM_WIDTH = 3  # pixels
_SEAM_QUANTILE = 0.97
_MIN_SEAM_DISTINCTNESS = 0.3
_MIN_CORRELATION = 0.7
_VIEW_SIZE = (160, 120)


def reject_stereo(views: ResizedFrames) -> None:
    greys = [views.grey[frame] for frame in sample_uniform_frames(list(range(len(views))), _PROBED_FRAMES)]
    for layout, images in (("side-by-side", greys), ("top-and-bottom", [grey.T for grey in greys])):
        if 3 * sum(map(_is_side_by_side, images)) > len(images):
            raise create_stereo_error("the input", layout)


def _is_side_by_side(grey: Grey) -> bool:
    """Return whether the halves show the same scene, with a seam between them."""
    rows = grey[::2].astype(np.int16)
    middle, textured = grey.shape[1] // 2, np.flatnonzero(np.ptp(rows, axis=0) > 2 * _FLAT_TOLERANCE)
    seam = int(np.searchsorted(textured, middle))  # after removing the bars beside each view
    if min(seam, len(textured) - seam) < middle / 2:
        return False
    if not _has_seam(rows[:, textured], seam):
        return False
    left, right = (
        cv2.resize(np.ascontiguousarray(grey[:, columns]), _VIEW_SIZE, interpolation=cv2.INTER_AREA)
        for columns in np.split(textured, [seam])
    )
    return _correlate_after_flow(left, right) > _MIN_CORRELATION


def _has_seam(rows: np.ndarray, seam: int) -> bool:
    """Return whether there is a strong edge at column `seam` that, unlike one in a repeating texture, occurs once."""
    nearby = np.arange(seam - _SEAM_WIDTH - 2, seam + 2)
    # Adjacent columns tell a seam from fine texture, and a wider gap spans a seam that resizing has blurred.
    fine_steps, steps = (rows[:, gap:] - rows[:, :-gap] for gap in (1, _SEAM_WIDTH))
    # The logarithm favours a seam, which spans all rows, over a short edge of high contrast.
    strengths = [np.log1p(np.abs(values)).mean(0) for values in (fine_steps, steps)]
    if all(values[nearby].max() <= np.quantile(np.delete(values, nearby), _SEAM_QUANTILE) for values in strengths):
        return False
    step = steps[:, [nearby[strengths[1][nearby].argmax()]]]
    others = np.delete(steps, nearby, 1)[:, _SEAM_WIDTH:-_SEAM_WIDTH]
    return bool(np.abs(others - step).mean(0).min() > _MIN_SEAM_DISTINCTNESS * np.abs(step).mean())


def _correlate_after_flow(first: Grey, second: Grey) -> float:
    """Return the correlation of the images' fine detail, after aligning them by optical flow."""

    def extract_detail(image: Grey) -> Map:
        detail = cv2.GaussianBlur(image.astype(np.float32), (0, 0), 0.8)
        return np.tanh((detail - cv2.GaussianBlur(detail, (0, 0), 2)) / 4)  # so that no single edge dominates

    flow = compute_dis_flow(first, second)
    overlap = find_in_bounds(flow)
    a, b = extract_detail(first), warp_image(extract_detail(second), flow) * overlap
    return float((a * b).sum() / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-6))
