"""Per-pixel inputs of the motion network: how measured optical flow differs from that of a static scene."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from ugg4d.depth.propagation import GreyView, compute_photometric_error
from ugg4d.geometry.division_model import compute_distorted_flow
from ugg4d.matching.optical_flow import compute_round_trip_error, find_in_bounds
from ugg4d.runtime.array_types import Float32, Flow, Image, Map, Mask

IMAGE_CHANNELS, _NEIGHBOUR_CHANNELS = 6, 10
CUE_CHANNELS = IMAGE_CHANNELS + 2 * _NEIGHBOUR_CHANNELS
_FLOW_SIGMA = 0.4  # pixels at map size
_INFINITE_DEPTH_FACTOR = 1e4


class MotionCues(NamedTuple):
    channels: Float32[np.ndarray, "CUE_CHANNELS h w"]
    unexplained: Mask
    """Where the flow to a neighbour is reliable, and aligns the images clearly better than the static scene does."""


class FlowNeighbour(NamedTuple):
    """An overlapping frame, with the optical flow to it and from it."""

    view: GreyView
    forward: Flow
    backward: Flow


def compute_motion_cues(view: GreyView, colour: Image, depth: Map, neighbours: Sequence[FlowNeighbour]) -> MotionCues:
    """`depth` is the model's, at the scale of the cameras. The channels of a missing one of two `neighbours` are 0."""
    cues, log_depth = np.zeros((CUE_CHANNELS, *depth.shape), np.float32), np.log(depth)
    cues[:3] = colour.transpose(2, 0, 1) / np.float32(64) - 2
    cues[3] = np.tanh((log_depth - np.median(log_depth[::4, ::4])) / 2) * 2
    cues[4] = _compress(8 * (log_depth - cv2.blur(log_depth, (15, 15))))
    cues[5] = _compress(cv2.morphologyEx(view.grey, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) / np.float32(8))
    unexplained = np.zeros(depth.shape, bool)
    for start, neighbour in zip(range(IMAGE_CHANNELS, CUE_CHANNELS, _NEIGHBOUR_CHANNELS), neighbours, strict=False):
        cues[start : start + _NEIGHBOUR_CHANNELS], mask = _compare_flows(view, depth, neighbour)
        unexplained |= mask
    return MotionCues(cues, unexplained)


def _compare_flows(view: GreyView, depth: Map, neighbour: FlowNeighbour) -> tuple[np.ndarray, Mask]:
    """Split the residual flow along and across the epipolar line. The part along it gives the triangulated depth."""
    limit, other = max(depth.shape), neighbour.view
    rigid, distant = (
        compute_distorted_flow(view.camera, other.camera, bound, view.distortion, other.distortion).clip(-limit, limit)
        for bound in (depth, depth * _INFINITE_DEPTH_FACTOR)
    )
    residual, parallax = (_to_complex(flow) for flow in (neighbour.forward - rigid, rigid - distant))
    product, length = residual * parallax.conj(), np.abs(parallax)
    # Triangulated over predicted inverse depth, minus 1. It tends to 0 where the parallax is below the flow's noise.
    excess = product.real / (np.square(length) + _FLOW_SIGMA**2)
    epipolar = rigid + (parallax * np.maximum(excess, -1))[..., None].view(np.float32)
    offsets = np.abs(residual), product.real / (length + 1e-3), np.abs(product.imag) / (length + 1e-3), length
    errors = [compute_photometric_error(view.grey, other.grey, x) for x in (neighbour.forward, rigid, epipolar)]
    round_trip = np.minimum(compute_round_trip_error(neighbour.forward, neighbour.backward), 8)
    in_bounds = find_in_bounds(rigid)
    unexplained = in_bounds & (round_trip < 1) & (errors[1] > 1.5 * errors[0] + 2)
    lengths, errors = [x / _FLOW_SIGMA for x in (*offsets, round_trip)], [x / 3 for x in errors]
    return _compress(np.array([*lengths, *errors, 4 * excess, 2 * in_bounds - 1], np.float32)), unexplained


def _to_complex(flow: Flow) -> np.ndarray:
    return np.ascontiguousarray(flow, np.float32).view(np.complex64)[..., 0]


def _compress(values: np.ndarray) -> np.ndarray:
    return np.copysign(np.log1p(np.abs(values)), values)
