"""Export a nerfstudio dataset: transforms.json with images, depth, masks and seed points."""

import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from ugg4d.exports.masks import write_masks
from ugg4d.exports.summary import ExportSummary
from ugg4d.fusion.point_cloud import fuse_static_cloud
from ugg4d.fusion.view_selection import sample_depths
from ugg4d.geometry.poses import OPENCV_TO_OPENGL
from ugg4d.geometry.projection import resize_depth
from ugg4d.io.media.frame_files import encode_png, format_frame_name, write_frame_files, write_frames
from ugg4d.io.ply import write_ply
from ugg4d.scene_data import SceneData

_MILLIMETRES_PER_METRE = 1000
_MAX_PNG_VALUE = 65535


def write_nerfstudio(directory: Path, scene: SceneData, shot: Sequence[int]) -> ExportSummary:
    cloud = fuse_static_cloud(scene, shot)
    write_ply(directory / "points.ply", cloud)
    write_frames(directory / "images", scene, shot)
    depth_suffix = _write_depth(directory / "depth", scene, shot)
    write_masks(directory / "masks", scene, shot)

    intrinsics = {frame: _get_intrinsics_fields(scene, frame) for frame in shot}
    has_one_camera = all(fields == intrinsics[shot[0]] for fields in intrinsics.values())
    frames = [
        {
            "file_path": f"images/{format_frame_name(frame, scene.provenance.generated)}",
            "depth_file_path": f"depth/{frame:06d}{depth_suffix}",
            "mask_path": f"masks/{frame:06d}.png",
            "transform_matrix": (scene.c2w[frame] @ OPENCV_TO_OPENGL).tolist(),
            **({} if has_one_camera else intrinsics[frame]),
        }
        for frame in shot
    ]
    shared_intrinsics = intrinsics[shot[0]] if has_one_camera else {}
    transforms = {"camera_model": "OPENCV", **shared_intrinsics, "ply_file_path": "points.ply", "frames": frames}
    (directory / "transforms.json").write_text(json.dumps(transforms, indent=1) + "\n")
    return ExportSummary(cameras=len(shot), points=len(cloud))


def _get_intrinsics_fields(scene: SceneData, frame: int) -> dict[str, Any]:
    (fx, _, cx), (_, fy, cy), _ = scene.intrinsics[frame].tolist()
    width, height = scene.camera(frame).size
    return {"fl_x": fx, "fl_y": fy, "cx": cx, "cy": cy, "w": width, "h": height}


def _write_depth(directory: Path, scene: SceneData, shot: Sequence[int]) -> str:
    """Write millimetres as 16-bit PNG, or as .npy if PNG would quantise or clip too much. Return the suffix."""
    sample = sample_depths(scene, shot) * _MILLIMETRES_PER_METRE
    near, far = np.quantile(sample, [0.05, 0.95]) if sample.size else (_MAX_PNG_VALUE, 0)
    suffix = ".png" if near >= 50 and far <= _MAX_PNG_VALUE else ".npy"

    def encode(frame: int) -> bytes:
        depth, size = scene.maps.depth[frame] * _MILLIMETRES_PER_METRE, scene.camera(frame).size
        if suffix == ".png":
            depth = resize_depth(np.where(depth <= _MAX_PNG_VALUE, depth, 0), size)
            return encode_png(cv2.add(depth, 0, dtype=cv2.CV_16U))
        buffer = io.BytesIO()
        np.save(buffer, resize_depth(depth, size))
        return buffer.getvalue()

    write_frame_files(directory, shot, lambda frame: f"{frame:06d}{suffix}", encode)
    return suffix
