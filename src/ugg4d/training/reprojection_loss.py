"""A reprojection loss that enforces consistency between predicted depth and predicted cameras."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ugg4d.model.codec import Codec
from ugg4d.model.latents import Latents
from ugg4d.runtime.array_types import Float

_END_FRAMES = [0, -1]
"""Every codec gives the first and last frames a slot each, so their depth is cheap to decode."""

type Vectors = Float[Tensor, "B T N 3"]


def compute_reprojection_error(
    codec: Codec, estimate: Latents, truth: Latents, optical_axes: Float[Tensor, "B T 3"]
) -> Float[Tensor, " B"]:
    """Return the mean squared angular error of the first and last frames' points, reprojected into every frame.

    Points and cameras come from `estimate`, and only the correspondences from `truth`, so the error is invariant
    to a global similarity transform.
    """
    with torch.no_grad():
        true_rays, true_origins, true_depth = _decode_geometry(codec, truth)
        cosines = (true_rays * optical_axes[:, :, None]).sum(-1, keepdim=True).clamp(min=0.05)
        true_bearings = _compute_bearings(true_rays, true_origins, true_depth / cosines[:, _END_FRAMES])
        in_view = (true_bearings * optical_axes[:, :, None]).sum(-1) >= cosines.amin(2)
    rays, origins, depth = _decode_geometry(codec, estimate)
    bearings = _compute_bearings(rays, origins, depth / cosines[:, _END_FRAMES])
    # Per frame, estimated rays are a linear map of the true rays; the map also applies between grid cells.
    to_estimate = _solve_ridge(true_rays.mT @ true_rays, true_rays.mT @ rays)
    squared_error = (bearings - F.normalize(true_bearings @ to_estimate, dim=-1, eps=1e-3)).square().sum(-1)
    return (squared_error * in_view).sum((1, 2)) / in_view.sum((1, 2)).clamp(min=1)


def _decode_geometry(codec: Codec, latents: Latents) -> tuple[Vectors, Float[Tensor, "B T 3"], Vectors]:
    """Return unit rays, camera centres (the least-squares ray intersections) and the end frames' depth per ray."""
    maps = codec.decode_rays(latents["ray"])
    rays, moments = rearrange(maps, "b t (part xyz) h w -> part b t (h w) xyz", part=2)
    rays = F.normalize(rays, dim=-1, eps=1e-3)
    normal = rays.shape[2] * torch.eye(3, device=rays.device) - rays.mT @ rays
    origins = _solve_ridge(normal, torch.linalg.cross(rays, moments).sum(2)[..., None])[..., 0]
    depth = codec.decode_depth(latents["depth"][:, :, _END_FRAMES])
    depth = F.interpolate(depth, maps.shape[-2:], mode="nearest-exact")
    return rays, origins, depth.flatten(2)[..., None]


def _compute_bearings(rays: Vectors, origins: Float[Tensor, "B T 3"], ranges: Tensor) -> Vectors:
    """Return unit vectors from each camera centre to the points of the end frames."""
    points = (origins[:, _END_FRAMES, None] + rays[:, _END_FRAMES] * ranges).flatten(1, 2)
    return F.normalize(points[:, None] - origins[:, :, None], dim=-1, eps=1e-3)


def _solve_ridge(matrix: Tensor, rhs: Tensor) -> Tensor:
    """Solve with ridge regularisation, because an untrained model's rays can all be parallel."""
    return torch.linalg.solve_ex(matrix + 1e-4 * torch.eye(3, device=matrix.device), rhs).result
