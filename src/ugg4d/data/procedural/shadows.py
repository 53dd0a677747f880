"""Soft shadows of static solids, from variance shadow maps (Donnelly and Lauritzen 2006)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, grid_sample

from ugg4d.data.procedural.shading import Values, Vectors, apply_matrix
from ugg4d.data.procedural.trajectories import look_at
from ugg4d.data.procedural.world import World
from ugg4d.data.procedural.world_batch import CameraBatch, SolidBatch, cast_camera_rays, to_device
from ugg4d.geometry.projection import make_intrinsics
from ugg4d.runtime.array_types import Float


class ShadowMap(NamedTuple):
    """Each world's depth from its light, relative to the subject and in units of `radius`."""

    moments: Float[Tensor, "B 2 S S"]
    """The local mean of depth and of its square."""
    cameras: CameraBatch
    distance: Float[Tensor, " B"]
    radius: Float[Tensor, " B"]
    blur_width: float
    """In units of `radius`."""


def render_shadow_map(
    worlds: Sequence[World], batch: SolidBatch, sources: np.ndarray, side: int, kernel_size: int
) -> ShadowMap:
    device = batch.shape.device
    subjects = np.stack([world.subject for world in worlds])
    radius = np.array([max(world.light.shadow_radius, 1e-3) for world in worlds])
    distance = np.linalg.norm(sources - subjects, axis=1)
    c2w = np.stack([look_at(source, subject) for source, subject in zip(sources, subjects, strict=True)])
    intrinsics = np.stack([make_intrinsics(side / 2 * ratio, (side, side)) for ratio in distance / radius])
    cameras = CameraBatch.from_matrices(c2w[:, None], intrinsics[:, None], device)
    ceiling = to_device(np.array([world.light.ceiling for world in worlds]), device)
    casts_shadow = (batch.centre[..., 1] < ceiling[:, None]) & (batch.displacement == 0).all(-1)
    casters = batch._replace(shape=torch.where(casts_shadow, batch.shape, -1))
    depth, _ = cast_camera_rays(casters, cameras, ceiling.new_zeros(1), (side, side))
    start, scale = to_device(distance, device), to_device(radius, device)
    depth = ((depth - start[:, None, None]) / scale[:, None, None]).clamp(-3, 3)
    powers = torch.stack([depth, depth * depth], 1)
    moments = avg_pool2d(powers, kernel_size, 1, kernel_size // 2, count_include_pad=False)
    return ShadowMap(moments, cameras, start, scale, 2 * kernel_size / side)


def compute_light_visibility(shadows: ShadowMap, point: Vectors, normal: Vectors) -> Values:
    """Return 0 in full shadow, and 1 in full light or outside the map."""
    clip_count, _, side, _ = shadows.moments.shape
    radius, distance = shadows.radius[:, None, None], shadows.distance[:, None, None]
    point, normal = (vectors.reshape(3, clip_count, -1, vectors.shape[-1]) for vectors in (point, normal))
    offset = point + normal * (0.3 * shadows.blur_width * radius) - shadows.cameras.eye.permute(2, 0, 1)[..., None]
    x, y, z = apply_matrix(shadows.cameras.to_pixels.permute(2, 3, 0, 1)[..., None], offset)
    grid = torch.stack([x, y], -1) / (z.clamp(min=1e-3)[..., None] * side / 2) - 1
    mean, mean_square = grid_sample(shadows.moments, grid, padding_mode="border", align_corners=False).unbind(1)
    depth_excess = (((z - distance) / radius).clamp(max=3) - mean).clamp(min=0)
    variance = (mean_square - mean * mean).clamp(min=1e-5)
    visibility = (1.25 * variance / (variance + depth_excess * depth_excess) - 0.25).clamp(min=0)
    border_fade = ((grid.abs().amax(-1) - 0.85) / 0.15).clamp(0, 1)
    return visibility.maximum(border_fade)
