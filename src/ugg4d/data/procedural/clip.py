"""One procedural clip as NumPy arrays, with its exact geometry."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ugg4d.data.clip import Clip
from ugg4d.data.procedural.render import Renderer
from ugg4d.data.procedural.rng import Rng
from ugg4d.data.procedural.scene_node import SceneNode
from ugg4d.data.procedural.textured_room import build_textured_room, sample_high_contrast_material
from ugg4d.data.procedural.trajectories import CameraMotion, compute_clip_times, look_at, sample_named_trajectory
from ugg4d.data.procedural.world import Shape, Solids, World
from ugg4d.geometry.poses import compute_relative_pose, transform_points
from ugg4d.geometry.projection import make_intrinsics, make_pixel_centres, project_points, unproject_depth
from ugg4d.runtime.array_types import Bool, Float, Flow, Intrinsics, Poses, Size, UInt8
from ugg4d.runtime.stack import Stack

TRANSLATING_MOTIONS: tuple[CameraMotion, ...] = ("walk", "orbit", "truck")
SKY_DEPTH = 1e7
PIXELS_PER_CHUNK = 80_000
"""Keeps the working set within a CPU's cache."""


@dataclass(frozen=True)
class ProceduralClip:
    rgb: UInt8[np.ndarray, "T H W 3"]
    depth: Float[np.ndarray, "T H W"]
    """In metres; 0 for sky."""
    c2w: Poses
    intrinsics: Intrinsics
    motion: Bool[np.ndarray, "T H W"]
    velocity: Float[np.ndarray, "T H W 3"]
    """Of the visible surface point, in world coordinates, in metres per frame."""

    @staticmethod
    def from_tensors(
        rgb: Tensor, depth: Tensor, velocity: Tensor, c2w: Poses, intrinsics: Intrinsics
    ) -> "ProceduralClip":
        """Convert the tensors of one clip, laid out as in `ProceduralBatch`."""
        pixels = (rgb * 255).round_().byte().movedim(1, -1).contiguous()
        maps = (pixels, depth, velocity.abs().amax(1) > 0, velocity.movedim(1, -1))
        frames, distances, motion, velocities = (tensor.cpu().numpy() for tensor in maps)
        return ProceduralClip(frames, distances, c2w, intrinsics, motion, velocities)

    def __len__(self) -> int:
        return len(self.rgb)

    def as_clip(self, name: str) -> Clip:
        return Clip(name, Stack.wrap(self.rgb), Stack.wrap(self.depth), self.c2w, self.intrinsics, metric=True)

    def flow(self, source: int, target: int) -> Flow:
        """Return the flow from frame `source` to frame `target`, including occluded pixels."""
        source, target = range(len(self))[source], range(len(self))[target]
        depth = np.where(self.depth[source] > 0, self.depth[source], SKY_DEPTH).astype(float)
        points = unproject_depth(depth, self.intrinsics[source])
        points = transform_points(compute_relative_pose(self.c2w[source], self.c2w[target]), points)
        points += (target - source) * self.velocity[source] @ self.c2w[target, :3, :3]
        flow = project_points(points, self.intrinsics[target]) - make_pixel_centres((depth.shape[1], depth.shape[0]))
        return flow.astype(np.float32)


def procedural_clip(
    seed: int,
    *,
    frames: int = 9,
    size: Size = (224, 168),
    camera: CameraMotion | Literal["random"] = "random",
    moving: int | None = None,
    c2w: Poses | None = None,
    intrinsics: Intrinsics | None = None,
    amount: float | None = None,
    crossing: float = 0.0,
    supersample: int = 1,
) -> ProceduralClip:
    """Render a closed, richly textured room. A camera at the identity faces objects 3 to 8 m away.

    Args:
        camera: "random" samples one of `TRANSLATING_MOTIONS`. `c2w` overrides it, and sets `frames`.
        moving: the number of moving objects. None samples it, or means 0 if `crossing` is given.
        intrinsics: one matrix, or one for each frame.
        amount: the path length over the subject distance (4.5 m), or a pan's angle in radians.
            By default 0.035 per frame, up to 0.5.
        crossing: the fraction of the frame covered by a box that translates with the camera and moves down.
        supersample: colour is averaged over `supersample ** 2` rays per pixel, for antialiasing.
    """
    rng = Rng(seed)
    sampled_moving, sampled_motion = rng.choice([0, 0, 1, 2]), rng.choice(TRANSLATING_MOTIONS)
    default_intrinsics = make_intrinsics(rng.uniform(0.7, 1.0) * max(size), size)
    if moving is None:
        moving = 0 if crossing else sampled_moving
    world = build_textured_room(Rng(rng.random()), moving)
    if c2w is None:
        amount = min(0.035 * (frames - 1), 0.5) if amount is None else amount
        distance = float(np.linalg.norm(world.subject - world.eye))
        motion = sampled_motion if camera == "random" else camera
        c2w = sample_named_trajectory(rng, motion, compute_clip_times(frames), distance, amount)
    c2w = np.array(c2w, float)
    intrinsics = default_intrinsics if intrinsics is None else intrinsics
    intrinsics = np.broadcast_to(intrinsics, (len(c2w), 3, 3)).astype(float)
    if crossing:
        world = _add_crossing_box(Rng(seed), world, c2w, intrinsics[0], size, crossing)
    return _render_clip(world, c2w, intrinsics, size, supersample)


def _render_clip(world: World, c2w: Poses, intrinsics: Intrinsics, size: Size, supersample: int) -> ProceduralClip:
    """`c2w` is relative to a camera at `world.eye` that faces `world.subject`."""
    reference_pose, times = look_at(world.eye, world.subject), compute_clip_times(len(c2w))
    renderer = Renderer([world])
    chunk_length = max(PIXELS_PER_CHUNK // (size[0] * size[1] * supersample**2), 1)
    chunks = [slice(start, start + chunk_length) for start in range(0, len(c2w), chunk_length)]
    renderings = [
        renderer.render(reference_pose @ c2w[None, s], intrinsics[None, s], times[s], size, supersample) for s in chunks
    ]
    radiance, depth, displacement, _ = (torch.cat(column, 1)[0] for column in zip(*renderings, strict=True))
    to_reference = torch.from_numpy(reference_pose[:3, :3].T / max(len(c2w) - 1, 1)).float()
    velocity = (to_reference @ displacement.flatten(2)).view(displacement.shape)
    return ProceduralClip.from_tensors(radiance.clamp_(0, 1).sqrt_(), depth, velocity, c2w, intrinsics)


def _add_crossing_box(
    rng: Rng, world: World, c2w: Poses, intrinsics: Intrinsics, size: Size, area_fraction: float
) -> World:
    depth, thickness = 1.6, 0.05
    width, height = depth * np.array(size) / intrinsics.diagonal()[:2]
    height_fraction = area_fraction**0.6
    descent = 0.9 * (1 - height_fraction) * height
    node = SceneNode(rng).with_motion(tuple(c2w[-1, :3, 3] - c2w[0, :3, 3] + (0, descent, 0)))
    centre = (c2w[0, :3, 3] + c2w[-1, :3, 3]) / 2 + (0, 0, depth + thickness)
    half_size = (area_fraction / height_fraction * width / 2, height_fraction * height / 2, thickness)
    node.add(Shape.BOX, centre, half_size, sample_high_contrast_material(rng, 1.5))
    box, reference_pose = node.build_solids(), look_at(world.eye, world.subject)
    rotation = reference_pose[:3, :3]
    box = box._replace(
        centre=transform_points(reference_pose, box.centre),
        axes=rotation @ box.axes,
        texture_rotation=rotation @ box.texture_rotation,
        displacement=box.displacement @ rotation.T,
    )
    return replace(world, solids=Solids.concatenate([world.solids, box]))
