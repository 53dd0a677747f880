"""Dense flow fields of (dx, dy) in their own pixels: DIS estimation, composition and consistency checks."""

from functools import lru_cache
from threading import get_ident
from typing import Literal

import cv2
import numpy as np

from ugg4d.geometry.projection import make_pixel_centres
from ugg4d.runtime.array_types import Flow, Grey, Map, Mask, Size
from ugg4d.runtime.threads import WORKER_COUNT

FlowQuality = Literal["quick", "fine", "thorough"]

_MIN_QUICK_SIDE = 120


@lru_cache(maxsize=8)
def _get_pixel_grid(size: Size) -> Flow:
    return make_pixel_centres(size) - np.float32(0.5)


def _compute_targets(flow: Flow) -> Flow:
    return _get_pixel_grid((flow.shape[1], flow.shape[0])) + flow.astype(np.float32, copy=False)


def warp_image(image: np.ndarray, flow: Flow, interpolation: int = cv2.INTER_LINEAR) -> np.ndarray:
    """Sample `image` at each pixel plus its `flow`, with a replicated border."""
    return cv2.remap(image, _compute_targets(flow), None, interpolation, borderMode=cv2.BORDER_REPLICATE)


def compose_flows(first: Flow, second: Flow) -> Flow:
    """Return the flow of `first` followed by `second`."""
    return first + warp_image(second, first)


def compute_dis_flow(first: Grey, second: Grey, quality: FlowQuality = "fine") -> Flow:
    """Run OpenCV's dense inverse search. `fine` keeps a small map's detail, and `quick` is 3 times as fast."""
    quality = "fine" if quality == "quick" and is_too_small_for_quick_flow(first) else quality
    return _get_dis(get_ident(), first.shape, quality).calc(first, second, None)


def is_too_small_for_quick_flow(image: Grey) -> bool:
    return min(image.shape) < _MIN_QUICK_SIDE


@lru_cache(4 * WORKER_COUNT)
def _get_dis(thread: int, shape: tuple[int, ...], quality: FlowQuality) -> cv2.DISOpticalFlow:
    """Cache per `thread` and `shape`: an instance reuses its buffers, and a small shape alters its settings."""
    if quality == "thorough":
        return cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    dis = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    dis.setFinestScale(1 if quality == "quick" else 0)
    dis.setPatchStride(3 if quality == "quick" else 4)
    dis.setVariationalRefinementIterations(1)
    return dis


def refine_flow(first: Grey, second: Grey, initial_flow: Flow, quality: FlowQuality = "fine") -> Flow:
    """Estimate flow as a correction to `initial_flow`, which removes large motion and deformation."""
    return compose_flows(compute_dis_flow(first, warp_image(second, initial_flow), quality), initial_flow)


def resize_flow(flow: Flow, size: Size) -> Flow:
    height, width = flow.shape[:2]
    if (width, height) == size:
        return flow
    resized = cv2.resize(flow, size, interpolation=cv2.INTER_AREA if size[0] < width else cv2.INTER_LINEAR)
    return cv2.transform(resized, np.diag([size[0] / width, size[1] / height]))


def compute_flow_magnitude(flow: Flow) -> Map:
    return np.abs(np.ascontiguousarray(flow, np.float32).view(np.complex64)[..., 0])


def find_in_bounds(flow: Flow) -> Mask:
    height, width = flow.shape[:2]
    return cv2.inRange(_compute_targets(flow), (-0.5, -0.5), (width - 0.5, height - 0.5)) > 0


def compute_round_trip_error(forward: Flow, backward: Flow) -> Map:
    """Return each pixel's forward-backward error; infinite where `forward` leaves the frame."""
    error = compute_flow_magnitude(compose_flows(forward, backward))
    return np.where(find_in_bounds(forward), error, np.float32(np.inf))
