"""A `Scene` of unordered photos: three image sizes, and two shots whose frames are interleaved."""

from functools import cache

import numpy as np

from ugg4d.data.procedural import procedural_clip
from ugg4d.geometry.distortion import Distortion
from ugg4d.geometry.projection import make_intrinsics, resize_depth
from ugg4d.geometry.tracks import Tracks
from ugg4d.runtime.stack import Stack
from ugg4d.scene import Scene
from ugg4d.scene_data import Maps, Provenance

SIZES = [(160, 120), (120, 160), (200, 112)]
MAIN_SHOT, OTHER_SHOT = [0, 1, 3, 4, 5, 6, 8, 9, 10], [2, 7]
"""The frames of each shot."""


@cache
def make_photo_set_scene():
    path = procedural_clip(3, frames=len(MAIN_SHOT), size=(8, 8), camera="orbit", amount=0.7).c2w
    c2w = np.tile(np.eye(4), (11, 1, 1))
    c2w[MAIN_SHOT], c2w[OTHER_SHOT] = path[[4, 0, 7, 2, 8, 3, 6, 1, 5]], path[:2]
    shots = np.isin(np.arange(11), OTHER_SHOT).astype(int)
    sizes = [SIZES[frame % 3] for frame in range(11)]
    intrinsics = np.stack([make_intrinsics(0.85 * max(size), size) for size in sizes])
    clips = [
        procedural_clip(3 + int(shot), size=size, moving=0, c2w=pose[None], intrinsics=matrix, supersample=2)
        for shot, size, pose, matrix in zip(shots, sizes, c2w, intrinsics, strict=True)
    ]
    depth = np.stack([resize_depth(clip.depth[0], (160, 120)) for clip in clips])
    maps = Maps(*map(Stack.wrap, (depth, np.ones((11, 6, 8), np.float16), np.zeros((11, 6, 8), bool))))
    return Scene(
        Stack.wrap([clip.rgb[0] for clip in clips]),
        c2w,
        intrinsics,
        maps,
        np.arange(11) / 10,
        Provenance("nano", "abc", 0),
        frame_shots=shots,
        names=tuple(f"{['', 'b/', 'c/d/'][frame % 3]}{frame // 3}.png" for frame in range(11)),
        distortion=(Distortion("OPENCV_FISHEYE", (0.1, 0.0, 0.0, 0.0)), Distortion("SIMPLE_RADIAL", (-0.1,)))
        + (None,) * 9,
    )


def make_true_tracks(scene, shots):
    """For each list of frames in `shots`, project random points of its first frame into all of its frames."""
    shot_tracks = []
    for frames in shots:
        source = scene.camera(frames[0])
        pixels = np.random.default_rng(0).integers(0, source.size, (600, 2))
        points = source.unproject(pixels + 0.5, scene.depth[frames[0]][pixels[:, 1], pixels[:, 0]])
        cameras = [scene.camera(frame) for frame in frames]
        projected = np.stack([camera.project(points)[0] for camera in cameras], 1)
        inside = np.stack([camera.contains(projected[:, i]) for i, camera in enumerate(cameras)], 1).ravel()
        observations = (np.tile(frames, 600), projected.reshape(-1, 2).astype("f4"), np.ones((len(inside), 3), "f4"))
        shot_tracks.append(Tracks(points, np.full(600, len(frames)), *observations).select_observations(inside))
    return Tracks.concatenate(shot_tracks)
