"""Patch tracking between two frames, initialised by dense flow. The tracked fraction measures the flow's quality."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from ugg4d.matching.matches import Matches
from ugg4d.matching.optical_flow import compose_flows
from ugg4d.matching.patch_tracking import sample_half_size_map
from ugg4d.matching.resized_frames import ResizedFrames
from ugg4d.runtime.array_types import Flow, Grey, Mask, Pixels

_MAX_ROUND_TRIP_ERROR = 2.0  # pixels at map size
_MIN_TRACKED_POINTS = 100


class TrackedPoints(NamedTuple):
    forward: Matches
    backward: Matches
    tracked_fraction: float
    """The fraction of textured points that were tracked. It stays below 0.06 for unrelated images."""


def track_points(
    views: ResizedFrames, image_pair: Sequence[int], points: Sequence[Pixels], flows: Sequence[Flow]
) -> TrackedPoints:
    """Track in both directions, given each frame's `points` and its flow to the other frame."""
    tracked, tracked_count, textured_count = [], 0, 0
    for side in (0, 1):
        frame, source, forward, backward = image_pair[side], points[side], flows[side], flows[1 - side]
        matches = views.match_points(frame, image_pair[1 - side], source, forward)
        # Flow is unconstrained along an edge, so the round-trip error is whitened by the match's covariance.
        x, y = sample_half_size_map(compose_flows(forward, backward), source, cv2.INTER_NEAREST).T
        a, b, c = matches.whiteners.T
        consistent = np.hypot(a * x + b * y, c * y) < _MAX_ROUND_TRIP_ERROR * np.sqrt(a * a + b * b + c * c)
        tracked.append(matches.mask_valid(consistent))
        texture = find_textured_pixels(views.get_map_grey(frame)).view(np.uint8)
        textured = (sample_half_size_map(texture, source, cv2.INTER_NEAREST) > 0) & views.is_unmasked(frame, source)
        tracked_count += int((tracked[-1].valid & textured).sum())
        textured_count += int(textured.sum())
    fraction = tracked_count / textured_count if tracked_count >= _MIN_TRACKED_POINTS else 0.0
    return TrackedPoints(tracked[0], tracked[1], fraction)


def find_textured_pixels(image: Grey) -> Mask:
    """Find the pixels with enough local contrast to constrain flow."""
    return cv2.morphologyEx(cv2.blur(image, (3, 3)), cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8)) > 6
