"""Render examples/walk.mp4 and examples/photo.jpg: a village square, where a balloon is rising."""

import math
from pathlib import Path

import numpy as np
import torch

from ugg4d.data.procedural import furniture, materials, outdoor_objects
from ugg4d.data.procedural.patterns import Pattern
from ugg4d.data.procedural.render import Renderer
from ugg4d.data.procedural.rng import Rng
from ugg4d.data.procedural.scene_node import SceneNode
from ugg4d.data.procedural.sensor_model import SensorModel, apply_sensor_models
from ugg4d.data.procedural.trajectories import compute_clip_times, look_at
from ugg4d.data.procedural.world import Light, Material, Shape, World
from ugg4d.geometry.projection import make_intrinsics
from ugg4d.io.media.images import encode_jpeg
from ugg4d.io.media.mp4 import write_mp4
from ugg4d.runtime.array_types import Poses, Series, Size

FRAME_COUNT, FPS = 40, 15
SENSOR = SensorModel(brightness=0.56, vignette=0.2, shoulder=0.8, saturation=1.1, blur=-0.2)


def add_balloon(node: SceneNode) -> None:
    silk = Material(
        (0.55, 0.02, 0.02), (0.9, 0.6, 0.08), Pattern.COLLAGE, (3, 3), hue_variation=0.3, noise_contrast=0.3, gloss=0.4
    )
    node.add(Shape.BALL, (0, 2.6, 0), (0.7, 0.75, 0.7), silk)
    node.add(Shape.CONE, (0, 1.8, 0), (0.52, 0.33, 0.52), silk, (math.pi, 0, 0))
    node.add_upright(Shape.BOX, (0.13, 0.1, 0.13), materials.sample_wood(node.rng), (0, 1.15, 0))
    for x, z in furniture.CORNERS:
        node.add_rod((0.12 * x, 1.3, 0.12 * z), (0.2 * x, 1.85, 0.2 * z), 0.008, materials.RUBBER)


def build_square() -> World:
    def make_node(seed: int, x: float, z: float, yaw: float = 0) -> SceneNode:
        """Each object has its own generator, so that editing one does not change the others."""
        return SceneNode(Rng(seed), rows=ground.rows).create_child(x, 0, z, yaw)

    ground = SceneNode(Rng(0))
    paving = Material(
        (0.1, 0.09, 0.08), (0.52, 0.45, 0.36), Pattern.STONES, (3.6, 3.6), hue_variation=0.15, noise_contrast=0.9
    )
    ground.add(Shape.BOX, (0, -1, 0), (200, 1, 200), paving)
    houses = [(3, 14, 15, 3.9), (31, 7.3, 20, 3.4), (11, -1, 21, 3.1), (3, -9, 19, 2.7), (4, -14, 12, 2.0)]
    for seed, x, z, yaw in houses:
        outdoor_objects.add_building(make_node(seed, x, z, yaw), 4.2, 6.4 + 3 * (seed % 2 and abs(x) > 5), 3.5)
    leaves = materials.sample_foliage(Rng(3))
    outdoor_objects.add_tree(make_node(2, 7, 11.5), 7, leaves, branch_count=70)
    outdoor_objects.add_conifer(make_node(2, -8.5, 14), 8, leaves)
    outdoor_objects.add_bush(make_node(1, -4.6, 8.5), 0.9, leaves)
    outdoor_objects.add_fence(make_node(4, 3.6, 7.6, 0.3), 4)
    furniture.add_table(make_node(12, 1.6, 5.4, 0.5), 0.75, object_count=6)
    furniture.add_house_plant(make_node(1, 3.3, 6))
    furniture.add_house_plant(make_node(5, -1.9, 5.2))
    outdoor_objects.add_vehicle(make_node(19, -4.5, 13, 1.1))
    add_balloon(make_node(0, -0.6, 8).with_motion((0.3, 2.2, 0)))
    light = Light(
        source=(-360, 300, -170),
        direct=(1.9, 1.65, 1.3),
        ambient=(0.5, 0.58, 0.72),
        zenith=(0.1, 0.3, 0.9),
        horizon=(0.7, 0.82, 1),
        haze=0.002,
        clouds=0.85,
        shadow_radius=15,
    )
    return World(ground.build_solids(), np.array([0, 1.7, 0]), np.array([0, 1.5, 10]), light)


def render_frames(world: World, c2w: Poses, times: Series, size: Size, focal: float) -> np.ndarray:
    """Return [T,H,W,3] uint8 images. `focal` is in image widths."""
    renderer, intrinsics = Renderer([world], shadow_size=1120), make_intrinsics(focal * size[0], size)
    frames = [
        renderer.render(pose[None, None], intrinsics[None, None], time[None], size, 2).radiance
        for pose, time in zip(c2w, times, strict=True)
    ]
    rgb = apply_sensor_models(torch.cat(frames, 1), [SENSOR], [torch.Generator()])[0]
    return (rgb * 255).round().byte().movedim(1, -1).contiguous().numpy()


def render_walk(world: World, frame_count: int, size: Size, focal: float) -> np.ndarray:
    times = compute_clip_times(frame_count)
    centres = world.eye + np.column_stack([2.6 * times, 0.03 * np.sin(14 * times), 1.4 * times])
    return render_frames(world, np.stack([look_at(centre, world.subject) for centre in centres]), times, size, focal)


if __name__ == "__main__":
    directory, world = Path(__file__).parent, build_square()
    (directory / "photo.jpg").write_bytes(encode_jpeg(render_walk(world, 1, (960, 540), 0.72)[0]))
    write_mp4(directory / "walk.mp4", render_walk(world, FRAME_COUNT, (448, 336), 0.85), FPS, crf=22, preset="slow")
