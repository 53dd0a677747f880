"""Sintel's .cam files, one per frame."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ugg4d.geometry.poses import invert_poses
from ugg4d.io.cameras.records import CameraRecords, build_poses_from_matrices
from ugg4d.io.depth.formats import SINTEL_TAG
from ugg4d.runtime.errors import UserError

_VALUE_COUNT = 9 + 12


def read_sintel(paths: Sequence[Path]) -> CameraRecords:
    rows = np.stack([_read_values(path) for path in paths])
    intrinsics = rows[:, :9].reshape(-1, 3, 3)
    # Sintel's pixel centres are at integer coordinates.
    intrinsics[:, :2, 2] += 0.5
    names = tuple(path.stem for path in paths)
    return CameraRecords(c2w=invert_poses(build_poses_from_matrices(rows[:, 9:])), intrinsics=intrinsics, names=names)


def _read_values(path: Path) -> np.ndarray:
    """Read the flattened intrinsics, followed by the 3 x 4 world-to-camera matrix."""
    if path.stat().st_size != len(SINTEL_TAG) + 8 * _VALUE_COUNT or path.read_bytes()[:4] != SINTEL_TAG:
        raise UserError(f"{path} is not a complete Sintel camera file")
    return np.fromfile(path, "<f8", offset=len(SINTEL_TAG))
