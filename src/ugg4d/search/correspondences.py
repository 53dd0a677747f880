"""The frame pairs and flow correspondences that the verifier uses."""

from collections.abc import Sequence

import cv2
import numpy as np

from ugg4d.geometry.projection import make_pixel_centres
from ugg4d.matching.matches import Matches
from ugg4d.matching.optical_flow import compute_flow_magnitude, find_in_bounds, warp_image
from ugg4d.matching.pair_flows import FramePair, PairFlows
from ugg4d.runtime.array_types import Float, Flow, Image, Pixels

MAX_FRAME_GAP = 12


def select_frame_pairs(
    flows: PairFlows, frames: Sequence[int], anchor_count: int, target_motion: float
) -> list[FramePair]:
    """Pair evenly spaced anchor frames with the later frame at about `target_motion` pixels of flow."""
    anchors = np.unique(np.linspace(0, len(frames) - 2, anchor_count).round().astype(int))
    steps = flows.get_flows([(frames[anchor], frames[anchor + 1]) for anchor in anchors])
    speeds = np.array([np.median(compute_flow_magnitude(step)) for step in steps])
    gaps = (target_motion / np.maximum(speeds, 1e-6)).round().clip(1, MAX_FRAME_GAP).astype(int)
    targets = np.minimum(anchors + gaps, len(frames) - 1)
    return [(frames[anchor], frames[target]) for anchor, target in zip(anchors, targets, strict=True)]


def extract_flow_matches(forward: Flow, backward: Flow) -> Matches:
    """Return every second pixel whose flow stays in bounds and passes the forward-backward check."""
    warped = warp_image(backward, forward)
    tolerance = 0.01 * (compute_flow_magnitude(forward) ** 2 + compute_flow_magnitude(warped) ** 2) + 0.5
    consistent = (find_in_bounds(forward) & (compute_flow_magnitude(forward + warped) ** 2 <= tolerance))[::2, ::2]
    source = make_pixel_centres((forward.shape[1], forward.shape[0]))[::2, ::2][consistent]
    return Matches.from_points(source, source + forward[::2, ::2][consistent])


def compute_gradient_magnitude(image: Image) -> Float[np.ndarray, "H W"]:
    """Return the gradient magnitude, in grey levels per pixel."""
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    return cv2.magnitude(*(cv2.Sobel(grey, cv2.CV_32F, dx, 1 - dx, scale=1 / 8) for dx in (1, 0)))


def sample_nearest(image: np.ndarray, pixels: Pixels) -> np.ndarray:
    """Sample `image` at `pixels` by nearest neighbour, with a replicated border."""
    columns, rows = pixels.clip(0, (image.shape[1] - 1, image.shape[0] - 1)).astype(int).T
    return image[rows, columns]
