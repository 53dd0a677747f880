"""KITTI raw drives: camera 2, with the annotated depth maps if an ancestor directory contains them."""

from collections.abc import Set
from functools import partial
from pathlib import Path

import numpy as np

from ugg4d.data.clip import Clip
from ugg4d.data.layout import Layout, Openers
from ugg4d.data.readers.assembly import (
    OPENCV_CENTRE_OFFSET,
    attach_cameras,
    find_in_ancestors,
    list_numbered_images,
    open_depth_files,
)
from ugg4d.geometry.poses import invert_poses, make_poses
from ugg4d.io.cameras import CameraRecords
from ugg4d.io.media.images import open_image_stack
from ugg4d.io.text import read_lines, read_text
from ugg4d.runtime.array_types import Pose, Poses

_EARTH_RADIUS = 6378137
_FPS = 10


def _find_clips(directory: Path, entries: Set[str]) -> Openers:
    rectified = "image_02" in entries and directory.name.endswith("_sync")
    return {"": partial(_read_clip, directory)} if rectified else {}


def _read_clip(drive: Path) -> Clip:
    """If the drive has depth, keep only the frames that have it: all but the first and last five."""
    depth_path = f"{drive.name}/proj_depth/groundtruth/image_02"
    candidates = [f"{root}{split}/{depth_path}" for root in ("", "data_depth_annotated/") for split in ("val", "train")]
    depth_directory = find_in_ancestors(drive.parent, depth_path, *candidates)
    images = list_numbered_images(depth_directory or drive / "image_02/data")
    names = [path.name for path in images.values()]
    frames = open_image_stack([drive / "image_02/data" / name for name in names])
    depth = None if depth_directory is None else open_depth_files(depth_directory, names, lambda codes: codes / 256)
    clip = Clip("", frames, depth, timestamps=np.array(list(images)) / _FPS, metric=True)
    projection = _read_calibration(drive.parent / "calib_cam_to_cam.txt", "P_rect_02").reshape(3, 4)
    c2w = None
    if (drive / "oxts").is_dir():
        readings = [read_text(drive / "oxts/data" / f"{path.stem}.txt").split()[:6] for path in images.values()]
        camera_to_imu = invert_poses(_read_imu_to_camera(drive.parent, projection))
        c2w = _compute_imu_poses(np.array(readings, float)) @ camera_to_imu
    intrinsics = np.tile(projection[:, :3] + OPENCV_CENTRE_OFFSET, (len(clip), 1, 1))
    return attach_cameras(clip, CameraRecords(c2w=c2w, intrinsics=intrinsics))


def _read_calibration(path: Path, key: str) -> np.ndarray:
    values = dict(line.split(":", 1) for _, line in read_lines(path))
    return np.array(values[key].split(), float)


def _read_imu_to_camera(day: Path, projection: np.ndarray) -> Pose:
    imu_to_lidar, lidar_to_camera = (
        make_poses(_read_calibration(day / name, "R").reshape(3, 3), _read_calibration(day / name, "T"))
        for name in ("calib_imu_to_velo.txt", "calib_velo_to_cam.txt")
    )
    rectification = _read_calibration(day / "calib_cam_to_cam.txt", "R_rect_00").reshape(3, 3)
    baseline = np.array([projection[0, 3] / projection[0, 0], 0, 0])
    return make_poses(rectification, baseline) @ lidar_to_camera @ imu_to_lidar


def _compute_imu_poses(readings: np.ndarray) -> Poses:
    """Convert latitude, longitude, altitude, roll, pitch and yaw by a Mercator projection at the first reading."""
    from scipy.spatial.transform import Rotation

    latitude, longitude = np.radians(readings[:, :2]).T
    metres_per_radian = _EARTH_RADIUS * np.cos(latitude[0])
    east, north = metres_per_radian * longitude, metres_per_radian * np.arcsinh(np.tan(latitude))
    positions = np.stack([east, north, readings[:, 2]], 1)
    return make_poses(Rotation.from_euler("xyz", readings[:, 3:]).as_matrix(), positions - positions[0])


LAYOUT = Layout("kitti", _find_clips)
