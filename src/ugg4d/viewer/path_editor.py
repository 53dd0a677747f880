"""Editing of the camera path along which new views are generated."""

from dataclasses import dataclass, field

import numpy as np
import viser

from ugg4d.fusion.point_cloud import PointCloud, read_rgbd_frame
from ugg4d.geometry.camera import Camera
from ugg4d.geometry.camera_paths import interpolate_keyframe_poses
from ugg4d.runtime.array_types import Pose, Poses
from ugg4d.runtime.subsampling import sample_uniform_frames
from ugg4d.scene import Scene
from ugg4d.viewer.drawing import draw_camera, draw_path
from ugg4d.viewer.shot_view import ShotView

_COLOUR = (70, 190, 255)
_GRID_SIZE = 16
"""Coverage is measured on a grid with this many cells per side."""
_MAX_UNOBSERVED_FRACTION = 1 / 3
_COVERAGE_FRAMES = 8


@dataclass
class KeyframePath:
    """A path from the camera of `start_frame` through the keyframe `poses`."""

    start_frame: int = 0
    """The frame that was displayed when the first keyframe was added."""
    poses: list[Pose] = field(default_factory=list)
    """Camera-to-world, in the scene's coordinates."""

    def __str__(self) -> str:
        return f"{len(self.poses)} keyframe{'s' * (len(self.poses) > 1)}, starting from frame {self.start_frame}"

    def interpolate_poses(self, scene: Scene, length: int) -> Poses:
        return interpolate_keyframe_poses(np.stack([scene.c2w[self.start_frame], *self.poses]), length)


class PathEditor:
    """Edits and draws one shot's keyframe path."""

    def __init__(self, api: viser.SceneApi, shot_view: ShotView, path: KeyframePath) -> None:
        self.path, self.warning = path, ""
        self._api, self._shot_view = api, shot_view
        self._draw()

    def add_keyframe(self, pose: Pose, frame: int) -> None:
        """Append `pose`, which is in display coordinates. `frame` starts the path if it is empty."""
        if not self.path.poses:
            self.path.start_frame = frame
        self.path.poses.append(self._shot_view.to_display.invert().transform_poses(pose))
        self._draw()

    def remove_last_keyframe(self) -> None:
        del self.path.poses[-1:]
        self._draw()

    def _draw(self) -> None:
        self._api.remove_by_name("/shot/keys")
        self.warning = ""
        if not self.path.poses:
            return
        scene, to_display = self._shot_view.scene, self._shot_view.to_display
        for index, pose in enumerate(self.path.poses):
            camera = scene.camera(self.path.start_frame).replace_pose(to_display.transform_poses(pose))
            draw_camera(self._api, f"/shot/keys/{index}", camera, scale=0.07, color=_COLOUR)
        c2w = self.path.interpolate_poses(scene, 100)
        draw_path(self._api, "/shot/keys/path", [to_display.transform_poses(c2w)], _COLOUR)
        unobserved = estimate_unobserved_fraction(scene, self.path.start_frame, c2w[::3])
        if unobserved > _MAX_UNOBSERVED_FRACTION:
            problem = "This path goes far beyond what the frames show"
            self.warning = f"{problem}: up to {unobserved:.0%} of a view will be synthesised."


def estimate_unobserved_fraction(scene: Scene, frame: int, path: Poses) -> float:
    """Return the largest fraction of any view along `path`, with the lens of `frame`, that its shot does not cover."""
    frames = {frame, *sample_uniform_frames(scene.shot(scene.frame_shots[frame]), _COVERAGE_FRAMES)}
    views = [read_rgbd_frame(scene, source, 80 * 60) for source in frames]
    clouds, camera = [view.to_point_cloud(view.depth > 0) for view in views], scene.camera(frame)
    min_covered = min(_count_covered_cells(clouds, camera.replace_pose(c2w)) for c2w in path)
    return 1 - min_covered / max(_count_covered_cells(clouds, camera), 1)


def _count_covered_cells(clouds: list[PointCloud], camera: Camera) -> int:
    facing = [cloud.points[np.vecdot(cloud.normals, camera.c2w[:3, 3] - cloud.points) > 0] for cloud in clouds]
    pixels = camera.project(np.concatenate(facing))[0]
    return int(np.count_nonzero(np.histogramdd(pixels, _GRID_SIZE, [(0, side) for side in camera.size])[0]))
