"""Verification of the motion network's regions against the optical flow.

The network also responds where flow fails, as on a near door frame. An object is therefore accepted only if, somewhere
along its track, flow is reliable on it and aligns the images better than the static scene does.
"""

from collections.abc import Callable

import cv2
import numpy as np

from ugg4d.imaging.components import remove_small_components
from ugg4d.imaging.morphology import dilate_mask
from ugg4d.matching.optical_flow import warp_image
from ugg4d.runtime.array_types import Flags, Flow, Map, Mask
from ugg4d.runtime.components import find_connected_components
from ugg4d.runtime.stack import DiskBackedStack, Stack

_MIN_HOLE_AREA = 0.001  # of the frame
_MARGIN = 3  # pixels around an object's mask, in which its probability is kept


def find_verified_regions(probability: Map, unexplained: Mask, min_area: float, min_fraction: float) -> Mask:
    """Return the regions of `probability` that cover `min_area` of the frame and are `min_fraction` `unexplained`."""
    count, labels = _label_regions(probability)
    areas, evidence = (np.bincount(labels.ravel(), x.ravel(), count) for x in (probability, probability * unexplained))
    return ((areas > min_area * labels.size) & (evidence > min_fraction * areas))[labels] & (labels > 0)


def keep_verified_tracks(
    probabilities: Stack, verified: Stack, get_flow_to_previous: Callable[[int], Flow | None], require_pair: bool
) -> Stack:
    """Zero `probabilities` [K,h,w] except on tracks that overlap `verified`, twice in a row if `require_pair`."""
    starts, is_verified, links = [0], [], [np.empty((0, 2), int)]
    previous = np.zeros((1, 1), np.float32)
    for index, probability in enumerate(probabilities):
        count, labels = _label_regions(probability)
        is_verified.append(np.bincount(labels[verified[index] & (labels > 0)], minlength=count) > 0)
        if count > 1 and previous.any() and (flow := get_flow_to_previous(index)) is not None:
            links.append(
                _link_regions(labels, warp_image(previous, flow, cv2.INTER_NEAREST).astype(int)) + starts[:-3:-1]
            )
        previous = labels.astype(np.float32)
        starts.append(starts[-1] + count)
    edges, seeds = np.vstack(links), np.concatenate(is_verified)
    tracks = find_connected_components(len(seeds), edges)
    accepted = np.isin(tracks, tracks[edges[seeds[edges].all(1), 0] if require_pair else seeds])
    return DiskBackedStack.from_iterable(
        _mask_regions(probability, accepted[start:]) for probability, start in zip(probabilities, starts, strict=False)
    )


def fill_small_holes(probability: Map) -> Map:
    """The background's depth would show through them."""
    is_background = probability <= 0.5
    return np.where(
        is_background & ~remove_small_components(is_background, _MIN_HOLE_AREA), np.float32(0.75), probability
    )


def _label_regions(probability: Map) -> tuple[int, np.ndarray]:
    return cv2.connectedComponents((probability > 0.5).view(np.uint8))


def _link_regions(labels: np.ndarray, warped: np.ndarray) -> np.ndarray:
    """Return [N,2] pairs of `labels` and `warped` labels that overlap in a quarter of the smaller region."""
    shape = labels.max() + 1, warped.max() + 1
    overlap = np.bincount(
        np.ravel_multi_index((labels.ravel(), warped.ravel()), shape), minlength=np.prod(shape)
    ).reshape(shape)
    return np.argwhere(4 * overlap[1:, 1:] > np.minimum.outer(overlap.sum(1), overlap.sum(0))[1:, 1:]) + 1


def _mask_regions(probability: Map, accepted: Flags) -> Map:
    mask = accepted[_label_regions(probability)[1]]
    return fill_small_holes(probability * (mask | dilate_mask(mask, _MARGIN) & (probability <= 0.5)))
