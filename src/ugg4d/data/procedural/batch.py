"""Batched rendering of shots on one device, for training."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from ugg4d.data.procedural.atlas import Atlas
from ugg4d.data.procedural.clip import SKY_DEPTH, ProceduralClip
from ugg4d.data.procedural.render import Renderer
from ugg4d.data.procedural.sensor_model import apply_sensor_models
from ugg4d.data.procedural.shading import apply_matrix
from ugg4d.data.procedural.shots import Shot
from ugg4d.data.procedural.trajectories import compute_clip_times
from ugg4d.data.procedural.world_batch import CameraBatch, to_device
from ugg4d.geometry.projection import resize_intrinsics
from ugg4d.runtime.array_types import Bool, Float, Size


@dataclass(frozen=True)
class ProceduralBatch:
    rgb: Float[Tensor, "B T 3 H W"]
    """From 0 to 1."""
    depth: Float[Tensor, "B T H W"]
    """In metres; 0 for sky."""
    velocity: Float[Tensor, "B T 3 H W"]
    """Of the visible surface point, in world coordinates, in metres per frame."""
    c2w: Float[np.ndarray, "B T 4 4"]
    intrinsics: Float[np.ndarray, "B T 3 3"]

    def clip(self, index: int) -> ProceduralClip:
        return ProceduralClip.from_tensors(
            self.rgb[index], self.depth[index], self.velocity[index], self.c2w[index], self.intrinsics[index]
        )

    def flow(self, step: int) -> tuple[Float[Tensor, "B T 2 H W"], Bool[Tensor, "B T H W"]]:
        """Return the flow from each frame t to frame t + `step`, and whether the point is visible there.

        Where t + `step` is out of range, the flow is 0 and no point is visible.
        """
        _, frame_count, height, width = self.depth.shape
        device = self.depth.device
        source_indices = np.arange(frame_count)
        exists = (source_indices + step >= 0) & (source_indices + step < frame_count)
        target_indices = np.where(exists, source_indices + step, source_indices)
        source = CameraBatch.from_matrices(self.c2w[:, source_indices], self.intrinsics[:, source_indices], device)
        target = CameraBatch.from_matrices(self.c2w[:, target_indices], self.intrinsics[:, target_indices], device)
        y, x = torch.meshgrid(*(torch.arange(n, device=device) + 0.5 for n in (height, width)), indexing="ij")
        depth = torch.where(self.depth > 0, self.depth, SKY_DEPTH)
        pixels = torch.stack([x, y, torch.ones_like(x)])[:, None, None]
        offset = (source.eye - target.eye).movedim(-1, 0)[..., None, None] + step * self.velocity.movedim(2, 0)
        point = apply_matrix(_broadcast_over_pixels(source.to_world), pixels) * depth + offset
        u, v, z = apply_matrix(_broadcast_over_pixels(target.to_pixels), point)
        u, v = u / z.clamp(min=1e-6), v / z.clamp(min=1e-6)
        grid = torch.stack([2 * u / width - 1, 2 * v / height - 1], -1).clamp(-2, 2).flatten(0, 1)
        target_maps = depth[:, target_indices].flatten(0, 1)[:, None]
        target_depth = grid_sample(target_maps, grid, "nearest", align_corners=False)
        mask = to_device(exists, device)[:, None, None]
        visible = (z > 0) & (target_depth.view_as(z) * mask > 0.95 * z.clamp(max=SKY_DEPTH))
        return torch.stack([(u - x) * mask, (v - y) * mask], 2), visible


def _broadcast_over_pixels(matrices: Float[Tensor, "B T 3 3"]) -> Float[Tensor, "3 3 B T 1 1"]:
    return matrices.permute(2, 3, 0, 1)[..., None, None]


@torch.no_grad()
def render_shots(
    shots: Sequence[Shot],
    size: Size,
    device: torch.device | str = "cpu",
    supersample: int = 1,
    compiled: bool = False,
    atlas: Atlas | None = None,
) -> ProceduralBatch:
    """Render `shots`, which must have equal frame counts.

    Args:
        supersample: colour is averaged over `supersample ** 2` rays per pixel, for antialiasing.
        compiled: fuse the per-pixel work with torch.compile, which is faster over a long run.
        atlas: overrides the default texture atlas.
    """
    c2w = np.stack([shot.c2w for shot in shots])
    frame_count = c2w.shape[1]
    shot_intrinsics = resize_intrinsics(np.stack([shot.intrinsics for shot in shots]), (1, 1), size)
    intrinsics = shot_intrinsics[:, None].repeat(frame_count, 1)
    renderer = Renderer([shot.world for shot in shots], device, compiled, atlas=atlas)
    rendering = renderer.render(c2w, intrinsics, compute_clip_times(frame_count), size, supersample)
    generators = [torch.Generator(device).manual_seed(shot.seed % 2**63) for shot in shots]
    rgb = apply_sensor_models(rendering.radiance, [shot.sensor for shot in shots], generators)
    return ProceduralBatch(rgb, rendering.depth, rendering.displacement / max(frame_count - 1, 1), c2w, intrinsics)
