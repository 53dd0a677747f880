"""Drawing of cameras, paths and points with viser. Lengths are in units of the median depth."""

from typing import Any

import cv2
import numpy as np
import viser
from viser.transforms import SO3

from ugg4d.geometry.alignment import Similarity
from ugg4d.geometry.camera import Camera
from ugg4d.geometry.gravity_alignment import compute_level_rotation
from ugg4d.geometry.poses import make_poses
from ugg4d.runtime.array_types import Float, Points, Pose, Poses, UInt8

UP = np.array([0.0, -1, 0])
_DOT_SIZE = 0.012


def compute_display_transform(c2w: Poses, unit: float, up: Points | None) -> Similarity:
    """Return the world-to-display transform: upright, with the first camera at the origin and `unit` as 1."""
    rotation = compute_level_rotation(c2w, up)
    return Similarity(1 / unit, rotation, -rotation @ c2w[0, :3, 3] / unit)


def to_viser_pose(c2w: Pose) -> dict[str, Any]:
    return {"wxyz": SO3.from_matrix(c2w[:3, :3]).wxyz, "position": c2w[:3, 3]}


def to_viser_frustum(camera: Camera) -> dict[str, Any]:
    width, height = camera.size
    return {"fov": float(2 * np.arctan(height / 2 / camera.intrinsics[1, 1])), "aspect": width / height}


def draw_camera(api: viser.SceneApi, name: str, camera: Camera, **style: Any) -> viser.CameraFrustumHandle:
    style |= {"thickness": 1.5, "thickness_units": "screen", "format": "jpeg", "cast_shadow": False}
    return api.add_camera_frustum(name, **to_viser_pose(camera.c2w), **to_viser_frustum(camera), **style)


def draw_path(api: viser.SceneApi, name: str, runs: list[Poses], colour: tuple[int, int, int]) -> None:
    """Draw a polyline through each run of poses, or a dot for a run of one."""
    segments = np.concatenate([np.stack([c2w[:-1, :3, 3], c2w[1:, :3, 3]], 1) for c2w in runs])
    draw_lines(api, name, segments, colour)
    if isolated := [c2w[0, :3, 3] for c2w in runs if len(c2w) == 1]:
        draw_points(api, f"{name}/isolated", np.array(isolated), np.array(colour, np.uint8), _DOT_SIZE)


def draw_lines(api: viser.SceneApi, name: str, segments: Points, colour: tuple[int, int, int]) -> None:
    api.add_line_segments(name, segments, colour, thickness=2.5, thickness_units="screen")


def draw_points(
    api: viser.SceneApi, name: str, points: Points, colours: np.ndarray, size: float
) -> viser.PointCloudHandle:
    style: dict[str, Any] = {"point_shape": "rounded", "point_shading": "flat", "precision": "float32"}
    return api.add_point_cloud(name, points, colours, point_size=size, **style)


def colour_by_confidence(confidence: Float[np.ndarray, " N"]) -> UInt8[np.ndarray, "N 3"]:
    """Map 0 to purple and 1 to yellow. The darkest part of the colour map is omitted, as the background is dark."""
    table = cv2.applyColorMap(np.linspace(48, 255, 256).astype(np.uint8), cv2.COLORMAP_PLASMA).reshape(256, 3)
    return table[(255 * confidence).round().astype(int).clip(0, 255), ::-1]


def get_camera_pose(camera: viser.CameraHandle) -> Pose:
    return make_poses(SO3(camera.wxyz).as_matrix(), camera.position)
