"""The guide: per-token image features, pixels and flow, which nano uses instead of video pretraining."""

from functools import partial

import cv2
import numpy as np
from einops import rearrange

from ugg4d.matching.optical_flow import compute_round_trip_error, resize_flow
from ugg4d.matching.pair_flows import PairFlows
from ugg4d.model.image_encoder import ImageEncoder
from ugg4d.model.latents import compute_cell_centres, patchify
from ugg4d.model.patch_codec import PATCH_SIZE
from ugg4d.runtime.array_types import Bool, Float, Size
from ugg4d.runtime.arrays import Array, get_namespace

DINO_LAYERS = (6, 9, 12)

type GuideFlow = Float[Array, "B T 2 3 H/2 W/2"]
"""Forward, then backward flow. Channels: x and y in viewport pixels, and a validity mask."""


def compute_guide_features(
    rgb: Float[Array, "B T 3 H W"], has_frame: Bool[Array, "B T"], flow: GuideFlow | None, dino: ImageEncoder | None
) -> Float[Array, "B T N F"]:
    xp = get_namespace(rgb)
    zeros = partial(xp.zeros, dtype=rgb.dtype, device=rgb.device)
    pixels = patchify(rgb.swapaxes(1, 2), PATCH_SIZE) * has_frame[..., None, None]
    if flow is None:
        flow = zeros((*rgb.shape[:2], 2, 3, rgb.shape[3] // 2, rgb.shape[4] // 2))
    parts = [pixels, _compute_flow_features(flow)]
    if dino is not None:
        features = zeros((*pixels.shape[:3], len(DINO_LAYERS) * dino.width))
        if has_frame.any():
            features[has_frame] = dino(rgb[has_frame], DINO_LAYERS)
        parts.insert(0, features)
    return xp.concatenate(parts, -1)


def compute_guide_flow(flows: PairFlows, frame_count: int, size: Size) -> Float[np.ndarray, "T 2 3 H/2 W/2"]:
    """Compute the `GuideFlow` of one clip whose frames are all observed."""
    grid = (size[0] // 2, size[1] // 2)
    guide_flow = np.zeros((frame_count, 2, 3, grid[1], grid[0]), np.float32)
    pairs = [(frame, frame + 1) for frame in range(frame_count - 1)]
    for (first, second), pair_flows in zip(pairs, flows.get_bidirectional_flows(pairs), strict=True):
        for frame, direction in ((first, 0), (second, 1)):
            forward, backward = (resize_flow(flow, size) for flow in (pair_flows[direction], pair_flows[1 - direction]))
            tolerance = 0.75 + 0.02 * cv2.magnitude(forward[..., 0], forward[..., 1])
            is_consistent = compute_round_trip_error(forward, backward) < tolerance
            downsampled = cv2.resize(np.dstack([forward, is_consistent]), grid, interpolation=cv2.INTER_AREA)
            valid = downsampled[..., 2:] > 0.6
            guide_flow[frame, direction] = np.dstack([downsampled[..., :2] * valid, valid]).transpose(2, 0, 1)
    return guide_flow


def _compute_flow_features(flow: GuideFlow) -> Float[Array, "B T N 490"]:
    """Patchify the flow and its residual from the best affine fit, which isolates parallax."""
    xp, (rows, columns) = get_namespace(flow), flow.shape[-2:]
    flat, positions = flow.reshape(*flow.shape[:-2], -1), compute_cell_centres(rows, columns, flow.device)
    motion, valid = flat[:, :, :, :2], flat[:, :, :, 2:]
    basis = xp.concatenate([positions, xp.ones_like(positions[:, :1])], 1)
    normal = (basis.T * valid) @ basis + 1e-2 * xp.eye(3, dtype=basis.dtype, device=flow.device)
    affine = (motion * valid) @ basis @ xp.linalg.inv(normal)
    parallax = xp.asinh((motion - affine @ basis.T) / 1.5)
    features = xp.concatenate([motion / 20, parallax, xp.ones_like(valid)], 3) * valid
    return patchify(rearrange(features, "b t direction c (h w) -> b (direction c) t h w", h=rows), PATCH_SIZE // 2)
