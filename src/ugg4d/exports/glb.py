"""Export binary glTF: the static point cloud and an animated camera, aligned with gravity."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from ugg4d.exports.gltf import Buffer, pack_glb
from ugg4d.exports.summary import ExportSummary
from ugg4d.fusion.point_cloud import PointCloud, fuse_static_cloud
from ugg4d.fusion.view_selection import estimate_scene_depth, is_continuous_path
from ugg4d.geometry.poses import OPENCV_TO_OPENGL
from ugg4d.io.colour import SRGB_TO_LINEAR
from ugg4d.io.media.mp4 import compute_frame_rate
from ugg4d.registration.ground_plane import compute_levelling_transform
from ugg4d.runtime.array_types import Series
from ugg4d.scene_data import SceneData

_POINTS_MODE = 0
_CAMERA_NODE = 1
_MAX_START_SECONDS = 3600
"""Later timestamps are wall-clock times, too large for glTF's 32-bit floats."""


def write_glb(path: Path, scene: SceneData, shot: Sequence[int]) -> ExportSummary:
    cloud, buffer = fuse_static_cloud(scene, shot), Buffer()
    pose_channels = _compute_pose_channels(scene, shot)
    perspective_channels = _compute_perspective_channels(scene, shot)
    nodes: list[dict[str, Any]] = [
        {"name": "Scene", **_compute_root_transform(scene, shot), "children": [1, 2]},
        {"name": "Camera", "camera": 0, **{name: values[0].tolist() for name, values in pose_channels.items()}},
        {"name": "Points"},
    ]
    document: dict[str, Any] = {"nodes": nodes, "cameras": [_build_camera(scene, shot, perspective_channels)]}
    channels = [({"node": _CAMERA_NODE, "path": name}, values) for name, values in pose_channels.items()]
    for name, values in perspective_channels.items():
        if np.ptp(values) > 1e-9:
            pointer = {"KHR_animation_pointer": {"pointer": f"/cameras/0/perspective/{name}"}}
            channels.append(({"path": "pointer", "extensions": pointer}, values))
            document["extensionsUsed"] = list(pointer)
    # Poses interpolated between unordered photos would be meaningless.
    interpolation = "LINEAR" if is_continuous_path(scene, shot) else "STEP"
    document["animations"] = [_build_animation(buffer, scene.timestamps[shot], channels, interpolation)]
    if len(cloud):
        nodes[2]["mesh"] = 0
        document["meshes"] = [_build_point_mesh(buffer, cloud)]
    path.write_bytes(pack_glb(document, buffer))
    return ExportSummary(cameras=len(shot), points=len(cloud), warnings=_list_intrinsics_warnings(scene, shot))


def _compute_pose_channels(scene: SceneData, shot: Sequence[int]) -> dict[str, np.ndarray]:
    c2w = scene.c2w[shot] @ OPENCV_TO_OPENGL
    xyzw = Rotation.from_matrix(c2w[:, :3, :3]).as_quat()
    # q and -q are the same rotation, but Blender would interpolate between them along the long arc.
    xyzw[1:] *= np.cumprod(np.where((xyzw[1:] * xyzw[:-1]).sum(1) < 0, -1, 1))[:, None]
    return {"translation": c2w[:, :3, 3], "rotation": xyzw}


def _compute_perspective_channels(scene: SceneData, shot: Sequence[int]) -> dict[str, np.ndarray]:
    relative_width, relative_height = (scene.image_sizes[shot] / scene.intrinsics[shot][:, [0, 1], [0, 1]]).T
    return {"yfov": 2 * np.arctan(relative_height / 2), "aspectRatio": relative_width / relative_height}


def _compute_root_transform(scene: SceneData, shot: Sequence[int]) -> dict[str, list[float]]:
    """Return the transform from the scene's world frame to glTF's, in which y is up."""
    levelling = OPENCV_TO_OPENGL @ compute_levelling_transform(scene, shot)
    quaternion = Rotation.from_matrix(levelling[:3, :3]).as_quat()
    return {"rotation": quaternion.tolist(), "translation": levelling[:3, 3].tolist()}


def _build_camera(scene: SceneData, shot: Sequence[int], perspective_channels: dict[str, np.ndarray]) -> dict[str, Any]:
    camera, scene_depth = scene.camera(shot[0]), estimate_scene_depth(scene, shot)
    perspective = {name: float(values[0]) for name, values in perspective_channels.items()}
    perspective |= {"znear": scene_depth / 100, "zfar": scene_depth * 1000}
    extras: dict[str, Any] = {"image_size": camera.size, "intrinsics": camera.intrinsics.tolist()}
    extras |= {"frames": list(shot), "image_sizes": scene.image_sizes[shot].tolist()}
    return {"type": "perspective", "perspective": perspective, "extras": extras}


def _list_intrinsics_warnings(scene: SceneData, shot: Sequence[int]) -> tuple[str, ...]:
    sizes, warnings = scene.image_sizes[shot], []
    if np.ptp(sizes, axis=0).any():
        warnings.append("the frames differ in size: in Blender, set the resolution to each frame's own")
    # Blender fits an imported camera's sensor to the height, and measures shift in image heights.
    shifts = (sizes / 2 - scene.intrinsics[shot][:, :2, 2]) / sizes[:, 1:]
    if np.ptp(shifts, axis=0).max() > 1e-5:
        warnings.append("glTF cannot store a principal point, so the frames' differing ones are omitted")
    elif np.abs(shifts).max() > 1e-5:
        shift = f"Shift X to {shifts[0, 0]:.5f} and Y to {-shifts[0, 1]:.5f}"
        warnings.append(f"glTF has no principal point: in Blender, set the camera's {shift}")
    return tuple(warnings)


def _build_animation(
    buffer: Buffer, timestamps: Series, channels: list[tuple[dict, np.ndarray]], interpolation: str
) -> dict[str, Any]:
    start = 0.0 if 0 <= timestamps[0] < _MAX_START_SECONDS else float(timestamps[0])
    times = (timestamps - start).astype(np.float32)
    if (np.diff(times) <= 0).any():
        times = np.arange(len(times)) / compute_frame_rate(timestamps)
    time_accessor = buffer.add_accessor(times)
    outputs = [buffer.add_accessor(values) for _, values in channels]
    samplers = [{"input": time_accessor, "output": output, "interpolation": interpolation} for output in outputs]
    targets = [{"sampler": index, "target": target} for index, (target, _) in enumerate(channels)]
    return {"name": "Camera path", "samplers": samplers, "channels": targets, "extras": {"time_offset": start}}


def _build_point_mesh(buffer: Buffer, cloud: PointCloud) -> dict[str, Any]:
    colours = SRGB_TO_LINEAR[cloud.colours]
    attributes = {"POSITION": buffer.add_accessor(cloud.points), "COLOR_0": buffer.add_accessor(colours)}
    return {"name": "Points", "primitives": [{"attributes": attributes, "mode": _POINTS_MODE}]}
