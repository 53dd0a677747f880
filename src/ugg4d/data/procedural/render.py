"""Render radiance, depth, motion and normals for batches of worlds and cameras."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from ugg4d.data.procedural import shading
from ugg4d.data.procedural.atlas import Atlas, load_atlas
from ugg4d.data.procedural.patterns import TEXTURE_COUNT
from ugg4d.data.procedural.raycast import FAR, compile_cached
from ugg4d.data.procedural.shading import Hits, Values, Vectors, apply_matrix, dot, normalise
from ugg4d.data.procedural.shadows import ShadowMap, compute_light_visibility, render_shadow_map
from ugg4d.data.procedural.world import TEXTURE_COLUMN, Light, World
from ugg4d.data.procedural.world_batch import CameraBatch, SolidBatch, cast_camera_rays, to_device
from ugg4d.geometry.projection import resize_intrinsics
from ugg4d.runtime.array_types import Float, Int, Series, Size

AMBIENT_SOURCE_OFFSET = np.array([1.0, 400.0, 0.0])
"""Ambient occlusion is approximated by a blurred shadow map from this offset to the subject."""


class Rendering(NamedTuple):
    radiance: Float[Tensor, "B T 3 H W"]
    """Linear, and mostly below 1."""
    depth: Float[Tensor, "B T H W"]
    """0 for sky."""
    displacement: Float[Tensor, "B T 3 H W"]
    """The world motion of the visible surface point between the clip's first and last frames."""
    normal: Float[Tensor, "B T 3 H W"]
    """In world coordinates."""


class Renderer:
    """Holds the view-independent state of a batch of worlds: solids, textures, lights and shadow maps."""

    def __init__(
        self,
        worlds: Sequence[World],
        device: torch.device | str = "cpu",
        compiled: bool = False,
        shadow_size: int = 280,
        atlas: Atlas | None = None,
    ) -> None:
        self.device, self.compiled = torch.device(device), compiled
        self.solids = SolidBatch.from_worlds(worlds, self.device)
        # The textured room needs only the first two textures, and generating them all takes a second.
        two_textures_suffice = all(world.solids.material[:, TEXTURE_COLUMN].max() < 2 for world in worlds)
        self.atlas = load_atlas(2 if two_textures_suffice else TEXTURE_COUNT, self.device) if atlas is None else atlas
        lights = zip(*(world.light for world in worlds), strict=True)
        self.light = [to_device(np.array(values).T, self.device) for values in lights]
        self.shadows: tuple[ShadowMap, ShadowMap] | None = None
        if any(world.light.shadow_radius for world in worlds):
            sources = np.array([world.light.source for world in worlds])
            ambient_sources = np.stack([world.subject for world in worlds]) + AMBIENT_SOURCE_OFFSET
            self.shadows = (
                render_shadow_map(worlds, self.solids, sources, shadow_size, 3),
                render_shadow_map(worlds, self.solids, ambient_sources, 112, 7),
            )

    def render(
        self,
        c2w: Float[np.ndarray, "B T 4 4"],
        intrinsics: Float[np.ndarray, "B T 3 3"],
        times: Series,
        size: Size,
        supersample: int = 1,
    ) -> Rendering:
        """Render at `times`, which run from -0.5 at a clip's start to 0.5 at its end.

        Radiance is averaged over `supersample ** 2` rays per pixel; the other outputs use the central ray.
        """
        clip_count, frame_count = c2w.shape[:2]
        cameras, time_tensor = CameraBatch.from_matrices(c2w, intrinsics, self.device), to_device(times, self.device)
        depth, solid = cast_camera_rays(self.solids, cameras, time_tensor, size, self.compiled)
        shade = compile_cached(_shade_pixels) if self.compiled else _shade_pixels
        light = Light._make(values.repeat_interleave(frame_count, -1)[..., None, None] for values in self.light)
        depth, *vectors = shade(self.solids, self.atlas, light, self.shadows, cameras, time_tensor, depth, solid)
        radiance, displacement, normal = (v.unflatten(1, (clip_count, frame_count)).movedim(0, 2) for v in vectors)
        if supersample > 1:
            supersampled_size = (size[0] * supersample, size[1] * supersample)
            supersampled_intrinsics = resize_intrinsics(intrinsics, size, supersampled_size)
            supersampled = self.render(c2w, supersampled_intrinsics, times, supersampled_size).radiance
            radiance = avg_pool2d(supersampled.flatten(0, 1), supersample).unflatten(0, (clip_count, frame_count))
        return Rendering(radiance, depth.unflatten(0, (clip_count, frame_count)), displacement, normal)


def _shade_pixels(
    batch: SolidBatch,
    atlas: Atlas,
    light: shading.Light,
    shadows: tuple[ShadowMap, ShadowMap] | None,
    cameras: CameraBatch,
    times: Float[Tensor, " T"],
    depth: Values,
    solid: Int[Tensor, "F H W"],
) -> tuple[Values, Vectors, Vectors, Vectors]:
    hit = (depth < FAR).float()
    depth = depth * hit
    y, x = (torch.arange(side, device=depth.device) + 0.5 for side in depth.shape[1:])
    x_step, y_step, corner = cameras.to_world.flatten(0, 1).permute(2, 1, 0)[..., None, None]
    ray = x_step * x + (y_step * y[:, None] + corner)
    length = dot(ray, ray).sqrt()
    view, point = ray / length, cameras.eye.flatten(0, 1).T[..., None, None] + ray * depth

    shape, centre, inverse_axes = _gather_per_pixel(solid, batch.shape, batch.centre, batch.inverse_axes)
    normal_matrix, texture_rotation = _gather_per_pixel(solid, batch.normal_matrix, batch.texture_rotation)
    displacement, material = _gather_per_pixel(solid, batch.displacement, batch.material)
    rest_point = point - displacement * times.repeat(len(batch.shape))[:, None, None]
    local_normal = shading.compute_local_normal(shape, apply_matrix(inverse_axes, rest_point - centre))
    texture_normal = normalise(apply_matrix(normal_matrix, local_normal))
    normal = apply_matrix(texture_rotation, texture_normal)
    footprint = depth * dot(x_step, x_step).sqrt() * (dot(normal, view).abs() + 0.02).rsqrt()
    texture_point = apply_matrix(texture_rotation.transpose(0, 1), rest_point)
    albedo = shading.compute_albedo(atlas, material, texture_point, texture_normal, footprint)

    direct_visibility = ambient_visibility = depth.new_ones(())
    if shadows is not None:
        direct_visibility, ambient_visibility = (
            compute_light_visibility(shadow, point, normal).view_as(depth) for shadow in shadows
        )
    hits = Hits(point, normal, albedo, *material[-2:])
    radiance = shading.compute_radiance(hits, light, view, direct_visibility, 0.4 + 0.6 * ambient_visibility)
    radiance = torch.lerp(light.horizon, radiance, (-light.haze * depth * length).exp())
    sky = shading.compute_sky_radiance(atlas, light, view)
    return depth, torch.lerp(sky, radiance, hit), displacement * hit, normal


def _gather_per_pixel(solid: Int[Tensor, "F H W"], *columns: Tensor) -> list[Tensor]:
    """Look up each pixel's `solid` in `columns` of a `SolidBatch`. The components become the leading dimensions."""
    clip_count, solid_count = columns[0].shape[:2]
    offsets = solid_count * torch.arange(clip_count, device=solid.device)[:, None]
    index = (solid.reshape(clip_count, -1) + offsets).flatten()
    tables = (column.reshape(clip_count * solid_count, -1).T.contiguous() for column in columns)
    return [
        table.gather(1, index.expand(len(table), -1)).view(*column.shape[2:], *solid.shape)
        for table, column in zip(tables, columns, strict=True)
    ]
