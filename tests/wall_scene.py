"""A `Scene` with closed-form geometry: a textured wall, a board in front of it and a moving object."""

import cv2
import numpy as np

from ugg4d.geometry.poses import make_poses, to_rotation_matrix
from ugg4d.runtime.stack import Stack
from ugg4d.scene import Scene
from ugg4d.scene_data import Candidate, Maps, Provenance

WALL_Z, BOARD_Z, MOVER_Z = 4.0, 2.5, 1.5
"""In the room's coordinate frame."""
ROOM_TO_WORLD = make_poses(to_rotation_matrix([0.5, -0.9, 0.7]), np.array([3.0, -2, 5]))
MOVER_COLOUR = (255, 0, 0)
_TEXTURE = cv2.resize(
    np.random.default_rng(0).uniform(40, 215, (64, 64, 3)), (1024, 1024), interpolation=cv2.INTER_CUBIC
).astype(np.uint8)


def to_room_frame(points):
    return (np.asarray(points) - ROOM_TO_WORLD[:3, 3]) @ ROOM_TO_WORLD[:3, :3]


def project_points(scene, frame, points):
    image = (points - scene.c2w[frame, :3, 3]) @ scene.c2w[frame, :3, :3] @ scene.intrinsics[frame].T
    return image[..., :2] / image[..., 2:]


def make_wall_scene(length=6, size=(128, 96), *, translation=1.0, zoom=0.0, mover=True, **fields):
    """The camera translates and rotates. Depth is stored at the frame size, confidence and motion at half."""
    width, height = size
    steps = np.linspace(0, 1, length)
    rotations = np.stack([to_rotation_matrix(translation * s * np.array([0, -0.15, 0])) for s in steps])
    poses = make_poses(rotations, translation * np.outer(steps, [0.8, -0.1, 0.2]))
    focals = width * (1 + zoom * steps)
    intrinsics = np.array([[[f, 0, width / 2], [0, 1.02 * f, height / 2], [0, 0, 1]] for f in focals])
    views = [_render(*camera, size, s if mover else 9) for *camera, s in zip(poses, intrinsics, steps, strict=True)]
    frames, depth, motion = map(np.stack, zip(*views, strict=True))
    motion = motion[:, ::2, ::2]
    maps = Maps(Stack.wrap(depth), Stack.wrap(np.full(motion.shape, 0.9, np.float16)), Stack.wrap(motion))
    fields = {"timestamps": 2 + np.arange(length) / 10, "provenance": Provenance("nano", "abc", 0)} | fields
    return Scene(Stack.wrap(frames), ROOM_TO_WORLD @ poses, intrinsics, maps, **fields)


def render_wall_view(c2w, intrinsics, size, time):
    """Return the image, depth and motion mask from any camera. The object is out of view at `time` 9."""
    return _render(np.linalg.inv(ROOM_TO_WORLD) @ c2w, intrinsics, size, time)


def make_candidates(scene, count):
    frames = np.array([0, len(scene) - 1])
    depth = scene.maps.depth[frames][:, ::4, ::4]
    cameras = (scene.c2w[frames], scene.intrinsics[frames])
    return tuple(
        Candidate(0, i, frames, *cameras, depth * (1 + i / 10), {"pose": i / 10}, () if i else ("pose",))
        for i in range(count)
    )


def _render(pose, intrinsics, size, time):
    x, y = np.meshgrid(np.arange(size[0]) + 0.5, np.arange(size[1]) + 0.5)
    rays = np.stack([x, y, np.ones_like(x)], -1) @ np.linalg.inv(intrinsics).T @ pose[:3, :3].T

    def hits_square(z, centre, half_size):
        hits = pose[:3, 3] + rays * (z - pose[2, 3]) / rays[..., 2:]
        return (np.abs(hits[..., :2] - centre) < half_size).all(-1)

    motion = hits_square(MOVER_Z, [0.7 * time - 0.2, -0.3], 0.13)
    planes = np.select([motion, hits_square(BOARD_Z, [0.3, 0.3], 0.4)], [MOVER_Z, BOARD_Z], WALL_Z)
    depth = (planes - pose[2, 3]) / rays[..., 2]
    texels = (pose[:2, 3] + rays[..., :2] * depth[..., None]) * 100 + 512
    image = cv2.remap(_TEXTURE, texels.astype(np.float32), None, cv2.INTER_LINEAR)
    image[motion] = MOVER_COLOUR
    return image, depth.astype(np.float32), motion
