"""Render one clip with moving subjects."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from ugg4d.data.procedural.dynamic.cameras import compute_camera_flow
from ugg4d.data.procedural.dynamic.layout import Layout, sample_layout
from ugg4d.data.procedural.dynamic.moving_shadows import render_shadow_maps
from ugg4d.data.procedural.dynamic.stage import CPU
from ugg4d.data.procedural.dynamic.video_sensor import apply_video_sensor
from ugg4d.data.procedural.render import AMBIENT_SOURCE_OFFSET, Renderer
from ugg4d.data.procedural.rng import Rng
from ugg4d.data.procedural.stills.textures import load_detail_atlas
from ugg4d.data.procedural.world import Solids, World
from ugg4d.geometry.projection import make_intrinsics
from ugg4d.geometry.viewport import compute_size_for_area
from ugg4d.runtime.array_types import Bool, Float, Intrinsics, Poses, Size, UInt8

SIDE_MULTIPLE = 16
_ASPECT_WEIGHTS = {(4, 3): 40, (16, 9): 45, (3, 4): 5, (9, 16): 10}


@dataclass(frozen=True)
class DynamicClip:
    rgb: UInt8[np.ndarray, "T H W 3"]
    depth: Float[np.ndarray, "T H W"]
    """In metres; 0 for sky."""
    c2w: Poses
    intrinsics: Float[np.ndarray, "T 3 3"]
    """In pixels."""
    motion: Bool[np.ndarray, "T H W"]
    """The whole of each subject that moves during the clip, with what it carries and without its shadow."""


def render_dynamic_clip(seed: int, frame_count: int, pixel_count: int, is_close_up: bool = False) -> DynamicClip:
    """Render `frame_count` keyframes of about `pixel_count` pixels each. The result is deterministic.

    With `is_close_up`, the main subject is near enough to cover about a quarter of the frame or more.
    """
    if frame_count < 1 or pixel_count < 1:
        raise ValueError(f"frame_count and pixel_count must be positive, not {frame_count} and {pixel_count}")
    rng = Rng(f"dynamic {seed}")
    aspect = rng.choices(list(_ASPECT_WEIGHTS), list(_ASPECT_WEIGHTS.values()))[0]
    size = compute_size_for_area(aspect, pixel_count, SIDE_MULTIPLE)
    focal = rng.log_uniform(0.62, 0.95) if rng.bernoulli(0.7) else rng.log_uniform(0.5, 1.6)
    intrinsics = make_intrinsics(focal * max(size), size)
    return render_layout(rng, sample_layout(rng, frame_count, intrinsics, size, is_close_up), intrinsics, size)


@torch.no_grad()
def render_layout(rng: Rng, layout: Layout, intrinsics: Intrinsics, size: Size) -> DynamicClip:
    world, moving_solids = _build_world(rng, layout)
    direct_shadows = render_shadow_maps(world, moving_solids, np.array(world.light.source), 224, 3)
    ambient_shadows = render_shadow_maps(world, moving_solids, world.subject + AMBIENT_SOURCE_OFFSET, 112, 7)
    radiance, depth, motion = [], [], []
    for frame, c2w in enumerate(layout.c2w):
        solids = Solids.concatenate([world.solids, *moving_solids[frame : frame + 1]])
        frame_world = replace(world, solids=solids, light=world.light._replace(shadow_radius=0))
        renderer = Renderer([frame_world], atlas=load_detail_atlas(CPU))
        shadow_index = frame if moving_solids else 0
        renderer.shadows = (direct_shadows[shadow_index], ambient_shadows[shadow_index])
        rendering = renderer.render(c2w[None, None], intrinsics[None, None], np.ones(1), size)
        radiance.append(rendering.radiance[0, 0].numpy())
        depth.append(rendering.depth[0, 0].numpy())
        motion.append((rendering.displacement[0, 0].numpy() != 0).any(0))
    rgb = apply_video_sensor(rng, np.stack(radiance), _compute_mean_flows(layout, size))
    return DynamicClip(rgb, np.stack(depth), layout.c2w, np.tile(intrinsics, (len(rgb), 1, 1)), np.stack(motion))


def _build_world(rng: Rng, layout: Layout) -> tuple[World, list[Solids]]:
    """Return the static world with the motionless subjects, and each frame's moving solids if there are any."""
    environment = layout.stage.environment
    static_solids, moving_rigs = [environment.solids], []
    for subject, root_poses in layout.subjects:
        rig = subject.build_rig(rng, layout.times, root_poses)
        if subject.is_moving:
            moving_rigs.append(rig)
        else:
            static_solids.append(rig.bake_solids(0))
    frames = range(len(layout.times) if moving_rigs else 0)
    moving_solids = [Solids.concatenate([rig.pose_solids(frame) for rig in moving_rigs]) for frame in frames]
    distance = float(np.linalg.norm(layout.focus - layout.camera.eye))
    light = environment.light._replace(shadow_radius=min(environment.light.shadow_radius, 6 + 1.2 * distance))
    return World(Solids.concatenate(static_solids), layout.camera.eye, layout.focus, light), moving_solids


def _compute_mean_flows(layout: Layout, size: Size) -> Float[np.ndarray, "T 2"]:
    """Approximate each frame's background flow over one frame interval, in pixels, from `layout.probe_depth`."""
    interval = np.ptp(layout.times) / max(len(layout.times) - 1, 1)
    pose_pairs = (layout.camera.compute_poses(np.array([time, time + interval])) for time in layout.times)
    flows = [compute_camera_flow(layout.probe_depth, layout.probe_intrinsics, c2w) for c2w in pose_pairs]
    return np.nan_to_num(np.median(flows, axis=1)) * size / layout.probe_depth.shape[::-1]
