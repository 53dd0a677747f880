"""COLMAP's sparse models, text and binary. Points are never read, so large models load quickly."""

import os
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ugg4d.geometry.distortion import Distortion
from ugg4d.geometry.poses import invert_poses
from ugg4d.io.cameras.records import CameraRecords, build_intrinsics, build_poses_from_quaternions
from ugg4d.io.files import make_natural_sort_key
from ugg4d.io.text import parse_numbers, read_lines
from ugg4d.runtime.errors import UserError

MODEL_DIRECTORIES = (".", "0", "sparse/0", "sparse", "colmap/sparse/0", "colmap", "reconstruction")

_MODELS = {
    "SIMPLE_PINHOLE": (1, 0),
    "PINHOLE": (2, 0),
    "SIMPLE_RADIAL": (1, 1),
    "RADIAL": (1, 2),
    "OPENCV": (2, 4),
    "OPENCV_FISHEYE": (2, 4),
    "FULL_OPENCV": (2, 8),
    "FOV": (2, 1),
    "SIMPLE_RADIAL_FISHEYE": (1, 1),
    "RADIAL_FISHEYE": (1, 2),
    "THIN_PRISM_FISHEYE": (2, 8),
    "RAD_TAN_THIN_PRISM_FISHEYE": (2, 12),
    "SIMPLE_DIVISION": (1, 1),
    "DIVISION": (2, 1),
    "SIMPLE_FISHEYE": (1, 0),
    "FISHEYE": (2, 0),
    "EUCM": (2, 2),
}
"""In order of model id: the number of focal lengths before cx and cy, and of distortion coefficients after."""
_MODEL_NAMES = dict(enumerate([*_MODELS, "EQUIRECTANGULAR"]))
_KEYPOINT_BYTES = 24
_MAX_NAME_LENGTH = 4096
_TRAILING_COMMENT = re.compile(r"\s#\s")


@dataclass(frozen=True)
class _Camera:
    size: tuple[float, float]
    pinhole: tuple[float, ...]
    distortion: Distortion | None


@dataclass(frozen=True)
class _Image:
    name: str
    camera_id: int
    pose: tuple[float, ...]
    """qw qx qy qz tx ty tz, world to camera."""


def is_model_file(path: Path) -> bool:
    if path.name == "cameras.txt":
        # Trajectory files use this name too.
        return any(re.match(r"\S+\s+[A-Z_]{3,}\s", line) for _, line in _read_data_lines(path))
    return path.stem in ("cameras", "images", "points3D") and path.suffix in (".txt", ".bin")


def read_colmap(cameras_path: Path) -> CameraRecords:
    """Read the model that contains `cameras_path`, sorted by image name."""
    if not cameras_path.is_file():
        raise ValueError(f"it is part of a COLMAP model, but {cameras_path.name} is not in the same directory")
    binary, images_path = cameras_path.suffix == ".bin", cameras_path.with_stem("images")
    cameras = dict(_read_binary_cameras(cameras_path) if binary else _read_text_cameras(cameras_path))
    images = []
    if images_path.is_file():
        images = list(_read_binary_images(images_path) if binary else _read_text_images(images_path))
    if not images and (len(cameras) != 1 or images_path.is_file()):
        raise UserError(f"{images_path} is missing, or lists no images")
    images.sort(key=lambda image: make_natural_sort_key(image.name))
    if orphan := next((image for image in images if image.camera_id not in cameras), None):
        raise UserError(f"{cameras_path} lacks camera {orphan.camera_id}, which {orphan.name!r} uses")
    used = [cameras[image.camera_id] for image in images] or list(cameras.values())
    poses = np.array([image.pose for image in images])
    return CameraRecords(
        c2w=invert_poses(build_poses_from_quaternions(poses[:, [1, 2, 3, 0]], poses[:, 4:])) if images else None,
        intrinsics=build_intrinsics(np.array([camera.pinhole for camera in used])),
        image_sizes=np.array([camera.size for camera in used], float),
        distortion=tuple(camera.distortion for camera in used),
        shared_intrinsics=len(cameras) == 1,
        names=tuple(image.name for image in images) or None,
        ordered=False,
    )


def _get_parameter_counts(model: str) -> tuple[int, int]:
    if model not in _MODELS:
        raise ValueError(f"the camera model {model[:40]} is not supported")
    return _MODELS[model]


def _make_camera(model: str, size: tuple[float, float], parameters: tuple[float, ...]) -> _Camera:
    focal_count, coefficient_count = _get_parameter_counts(model)
    if len(parameters) != focal_count + 2 + coefficient_count:
        expected_count = focal_count + 2 + coefficient_count
        raise ValueError(f"a {model} camera has {expected_count} parameters, not {len(parameters)}")
    if not np.isfinite(parameters).all():
        raise ValueError(f"a {model} camera has a non-finite parameter")
    pinhole = (parameters[0], *parameters[focal_count - 1 : focal_count + 2])
    return _Camera(size, pinhole, Distortion.from_coefficients(model, parameters[focal_count + 2 :]))


def _read_data_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield (location for error messages, text) for each line, without comments."""
    for line_number, line in read_lines(path):
        if not line.startswith("#"):
            yield f"{path}, line {line_number}", _TRAILING_COMMENT.split(line)[0] if "#" in line else line


def _read_text_cameras(path: Path) -> Iterator[tuple[int, _Camera]]:
    for location, line in _read_data_lines(path):
        fields = line.split()
        if len(fields) < 4:
            raise UserError(f"{location} is not CAMERA_ID MODEL WIDTH HEIGHT PARAMS")
        camera_id, width, height, *parameters = parse_numbers([fields[0], *fields[2:]], location)
        yield int(camera_id), _make_camera(fields[1], (width, height), tuple(parameters))


def _read_text_images(path: Path) -> Iterator[_Image]:
    for location, line in _read_data_lines(path):
        fields = line.split(maxsplit=9)
        # Detect keypoint lines by content, not position: editors and scripts drop the empty ones.
        has_numeric_suffix = line.rsplit(maxsplit=1)[-1].lstrip("-").replace(".", "").isdigit()
        if has_numeric_suffix and (len(line) > _MAX_NAME_LENGTH or len(line.split()) % 3 == 0):
            continue
        if len(fields) < 10:
            raise UserError(f"{location} is not IMAGE_ID QW QX QY QZ TX TY TZ CAMERA_ID NAME")
        _, *pose, camera_id = parse_numbers(fields[:9], location)
        yield _Image(fields[9].strip(), int(camera_id), tuple(pose))


def _unpack(file: BinaryIO, layout: str) -> tuple:
    data = file.read(struct.calcsize(layout))
    if len(data) < struct.calcsize(layout):
        raise UserError(f"{file.name} is truncated")
    return struct.unpack(layout, data)


def _read_binary_cameras(path: Path) -> Iterator[tuple[int, _Camera]]:
    with path.open("rb") as file:
        for _ in range(*_unpack(file, "<Q")):
            camera_id, model_id, width, height = _unpack(file, "<IiQQ")
            model = _MODEL_NAMES.get(model_id, f"number {model_id}")
            parameters = _unpack(file, f"<{sum(_get_parameter_counts(model)) + 2}d")
            yield camera_id, _make_camera(model, (width, height), parameters)


def _read_binary_images(path: Path) -> Iterator[_Image]:
    with path.open("rb") as file:
        size = path.stat().st_size
        for _ in range(*_unpack(file, "<Q")):
            _, *pose, camera_id = _unpack(file, "<I7dI")
            start = file.tell()
            name = file.read(_MAX_NAME_LENGTH).partition(b"\0")[0]
            file.seek(start + len(name) + 1)
            (keypoint_count,) = _unpack(file, "<Q")
            if file.tell() + keypoint_count * _KEYPOINT_BYTES > size:
                raise UserError(f"{path} is truncated")
            file.seek(keypoint_count * _KEYPOINT_BYTES, os.SEEK_CUR)
            yield _Image(name.decode(errors="replace"), camera_id, tuple(pose))
