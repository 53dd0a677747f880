"""Propagate depth to a frame from other frames, along optical flow or by reprojection."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from ugg4d.depth.uncertainty import PRIOR_SIGMA
from ugg4d.geometry.camera import Camera
from ugg4d.geometry.projection import make_pixel_centres
from ugg4d.matching.optical_flow import find_in_bounds, warp_image
from ugg4d.matching.resized_frames import ResizedFrames
from ugg4d.render.raster import warp_depth
from ugg4d.runtime.array_types import Flow, Grey, Map

_MAX_DEVIATION = 0.2  # in log depth
_EXPOSURE_RANGE = 8  # grey levels across a frame; a larger difference is attributed to object motion


class GreyView(NamedTuple):
    """One frame at map size."""

    grey: Grey
    camera: Camera
    distortion: float = 0.0
    """The division model's coefficient."""

    @staticmethod
    def from_frame(views: ResizedFrames, frame: int, camera: Camera) -> "GreyView":
        return GreyView(views.get_map_grey(frame), camera.resize(views.get_map_size(frame)))


def compute_photometric_error(first: Grey, second: Grey, flow: Flow) -> Map:
    """Return the local error of `second` warped by `flow` against `first`, in grey levels, less exposure changes."""
    difference = cv2.subtract(first, warp_image(second, flow), dtype=cv2.CV_32F)
    sample = difference[2::6, 2::6].ravel()
    median = float(np.partition(sample, len(sample) // 2)[len(sample) // 2])
    exposure = cv2.blur(difference.clip(median - _EXPOSURE_RANGE, median + _EXPOSURE_RANGE), (31, 31))
    return cv2.blur(np.abs(difference - exposure), (3, 3))


def compute_flow_confidence(view: GreyView, other: GreyView, flow: Flow) -> Map:
    """Return values from 0 to 1, high where `flow` aligns the two views."""
    error = compute_photometric_error(view.grey, other.grey, flow)
    return cv2.blur(find_in_bounds(flow) / (1 + np.square(error / 6)), (7, 7))


def transfer_depth(camera: Camera, other: Camera, flow: Flow, depth: Map) -> Map:
    """Sample the `depth` of `other` at the end of `flow`, and convert it to depth along the axis of `camera`."""
    depth_row = other.compute_transfer_matrix(camera)[2].astype(np.float32)
    other_depth = warp_image(depth, flow, cv2.INTER_NEAREST)
    slope = cv2.transform(make_pixel_centres(camera.size) + flow, depth_row[None, :3])
    return np.maximum(other_depth * slope + depth_row[3], other_depth / 4)


def propagate_depth(
    view: GreyView,
    others: Sequence[GreyView],
    flows: Sequence[Flow],
    depths: Iterable[Map],
    weights: Sequence[float | Map],
) -> Map:
    """Transfer `depths` along `flows`, and average their logarithms by `weights` and flow confidence."""
    total, weight_sum = np.zeros((2, *view.grey.shape), np.float32)
    for other, flow, depth, view_weight in zip(others, flows, depths, weights, strict=True):
        weight = compute_flow_confidence(view, other, flow) * view_weight + 1e-5
        total += weight * np.log(transfer_depth(view.camera, other.camera, flow, depth))
        weight_sum += weight
    return np.exp(total / weight_sum)


def reproject_depth(
    camera: Camera, others: Sequence[Camera], depths: np.ndarray, sigmas: np.ndarray, weights: Sequence[float]
) -> tuple[Map, Map]:
    """Return the mean of `depths` reprojected into `camera`, 0 where unobserved, and the sigma of its logarithm.

    That is the mean of `sigmas`, plus a share of the deviation between the views.
    """
    layers = []
    for other, depth, sigma, view_weight in zip(others, depths, sigmas, weights, strict=True):
        warped, warped_sigma = warp_depth(depth, sigma, other, camera)
        # Feather each view's weight at the border of its coverage, to avoid a seam.
        fade = cv2.blur((warped > 0).astype(np.float32), (15, 15)) * 2 - 1
        weight = (warped > 0) * np.maximum(fade, np.float32(0.02)) * np.float32(view_weight)
        layers.append((np.log(np.maximum(warped, 1e-9)), warped_sigma, weight))
    log_depths, sigmas, shares = np.stack(layers, 1)
    is_observed = shares.any(0)
    shares /= np.maximum(shares.sum(0), 1e-20)
    mean = (shares * log_depths).sum(0)
    sigma = (shares * (sigmas + np.minimum(np.abs(log_depths - mean), _MAX_DEVIATION) / 2)).sum(0)
    return np.exp(mean) * is_observed, np.where(is_observed, sigma, np.float32(2 * PRIOR_SIGMA))
