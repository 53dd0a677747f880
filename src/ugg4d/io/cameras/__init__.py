"""Camera file readers, with one module per format family. docs/inputs.md lists the formats."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ugg4d.io.cameras import arrays, colmap
from ugg4d.io.cameras.intrinsics_scaling import scale_intrinsics_to_frames
from ugg4d.io.cameras.records import CameraRecords
from ugg4d.io.cameras.sintel import read_sintel
from ugg4d.io.cameras.trajectory import read_trajectory
from ugg4d.io.cameras.transforms import read_transforms
from ugg4d.io.files import is_result, list_files, require_existing_path, wrap_read_errors
from ugg4d.io.media.frame_source import is_path
from ugg4d.io.result import load_scene
from ugg4d.io.text import read_json
from ugg4d.runtime.errors import UserError
from ugg4d.scene_data import SceneData

__all__ = ["CameraRecords", "read_cameras", "scale_intrinsics_to_frames"]

_DEFAULT_CAMERA_FILES = (
    "cameras.npz",
    "clip.json",
    "transforms.json",
    "transforms_train.json",
    *(f"{directory}/cameras{suffix}" for directory in colmap.MODEL_DIRECTORIES for suffix in (".bin", ".txt")),
    "groundtruth.txt",
    "extrinsic.txt",
)
"""Camera files to search for in a directory, in order of preference."""


def read_cameras(source: Any) -> CameraRecords:
    """Read cameras from a file, a directory, a Scene, an array, or a mapping with c2w or intrinsics."""
    if isinstance(source, CameraRecords):
        return source
    path = require_existing_path(source) if is_path(source) else None
    name = "the input" if path is None else str(path)
    # Corrupt files can contain infinities, which _validate_records rejects.
    with wrap_read_errors(name, "cameras"), np.errstate(all="ignore"):
        records = _from_memory(source) if path is None else _read_path(path)
        _validate_records(records)
    return replace(records, source=name)


def _from_memory(source: Any) -> CameraRecords:
    if isinstance(source, SceneData):
        sizes = source.image_sizes.astype(float)
        labels = CameraRecords.get_scene_labels(source)
        return CameraRecords(c2w=source.c2w, intrinsics=source.intrinsics, image_sizes=sizes, result=source, **labels)
    by_name = isinstance(source, Mapping) and all(isinstance(key, str) for key in source)
    in_memory = not isinstance(source, np.lib.npyio.NpzFile)
    if by_name and in_memory:
        arrays.check_keys(source)
    records = arrays.from_mapping(source) if by_name else arrays.from_array(source)
    return replace(records, in_memory=in_memory)


def _read_path(path: Path) -> CameraRecords:
    if path.is_dir():
        return _read_directory(path)
    suffix = path.suffix.lower()
    if path.name == "scene.json":
        return _read_directory(path.parent)
    if colmap.is_model_file(path):
        return colmap.read_colmap(path.with_stem("cameras"))
    if suffix == ".json":
        return _from_json(read_json(path))
    if suffix == ".cam":
        return read_sintel([path])
    return {".npz": arrays.read_npz, ".npy": arrays.read_npy}.get(suffix, read_trajectory)(path)


def _read_directory(directory: Path) -> CameraRecords:
    if is_result(directory):
        return _from_memory(load_scene(directory))
    if path := next((directory / name for name in _DEFAULT_CAMERA_FILES if (directory / name).is_file()), None):
        return _read_path(path)
    if paths := list_files(directory, [".cam"]):
        return read_sintel(paths)
    raise UserError(f"{directory} has no result, COLMAP model or transforms.json: give the camera file's path")


def _from_json(record: Any) -> CameraRecords:
    if not isinstance(record, dict):
        return arrays.from_array(record)
    is_transforms = isinstance(record.get("frames"), list) and "c2w" not in record
    return read_transforms(record) if is_transforms else arrays.from_mapping(record)


def _validate_records(records: CameraRecords) -> None:
    """Raise ValueError on an invalid pose, intrinsics or image size, the usual sign of an unsupported format."""
    errors = {}
    if records.c2w is not None:
        rotation, present = records.c2w[:, :3, :3], ~np.isnan(records.c2w).any((1, 2))
        orthonormal = np.abs(rotation @ rotation.swapaxes(1, 2) - np.eye(3)).max((1, 2)) < 0.02
        rigid = orthonormal & (np.linalg.det(rotation) > 0) & (np.abs(records.c2w) < 1e15).all((1, 2))
        rigid &= np.abs(records.c2w[:, 3] - [0, 0, 0, 1]).max(1) < 1e-4
        errors["a pose that is not a rotation and a translation"] = present & ~rigid
    if records.intrinsics is not None:
        focal, present = records.intrinsics[:, [0, 1], [0, 1]], ~np.isnan(records.intrinsics).any((1, 2))
        valid = (focal > 1e-6).all(1) & (np.abs(records.intrinsics) < 1e9).all((1, 2))
        errors["intrinsics that are not finite or lack positive focal lengths"] = present & ~valid
    if records.image_sizes is not None:
        errors["an invalid image size"] = ~((records.image_sizes >= 1) & (records.image_sizes < 1e6)).all(1)
    for description, invalid in errors.items():
        if invalid.any():
            row = invalid.argmax()
            raise ValueError(f"camera {repr(records.names[row]) if records.names else row + 1} has {description}")
