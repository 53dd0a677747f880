"""Per-frame variance shadow maps. The static solids are ray cast once per clip."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch

from ugg4d.data.procedural.dynamic.stage import CPU
from ugg4d.data.procedural.shadows import ShadowMap
from ugg4d.data.procedural.trajectories import look_at
from ugg4d.data.procedural.world import Solids, World
from ugg4d.data.procedural.world_batch import CameraBatch, SolidBatch, cast_camera_rays, to_device
from ugg4d.geometry.projection import make_intrinsics
from ugg4d.runtime.array_types import Points


def render_shadow_maps(
    world: World, moving_solids: Sequence[Solids], source: Points, side: int, kernel_size: int
) -> list[ShadowMap]:
    """Return one map for each frame's `moving_solids`, which are posed at time 1, or a single map if there are none."""
    distance, radius = float(np.linalg.norm(source - world.subject)), world.light.shadow_radius
    c2w, intrinsics = look_at(source, world.subject), make_intrinsics(side / 2 * distance / radius, (side, side))

    def cast_depth(frames: Sequence[Solids]) -> tuple[np.ndarray, CameraBatch]:
        batch = SolidBatch.from_worlds([World(solids, world.eye, world.subject) for solids in frames], CPU)
        poses, calibrations = (np.tile(matrix, (len(frames), 1, 1, 1)) for matrix in (c2w, intrinsics))
        cameras = CameraBatch.from_matrices(poses, calibrations, CPU)
        return cast_camera_rays(batch, cameras, torch.ones(1), (side, side))[0].numpy(), cameras

    casts_shadow = world.solids.centre[:, 1] < world.light.ceiling
    depths, camera = cast_depth([Solids._make(column[casts_shadow] for column in world.solids)])
    if moving_solids:
        depths = np.minimum(depths, cast_depth(moving_solids)[0])
    shadow_maps, scalars = [], (to_device(np.array([distance]), CPU), to_device(np.array([radius]), CPU))
    for depth in ((depths - distance) / radius).clip(-3, 3):
        moments = np.stack([cv2.blur(power, (kernel_size, kernel_size)) for power in (depth, depth * depth)])
        shadow_maps.append(ShadowMap(to_device(moments[None], CPU), camera, *scalars, 2 * kernel_size / side))
    return shadow_maps
