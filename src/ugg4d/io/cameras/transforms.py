"""transforms.json, as nerfstudio, instant-ngp, DL3DV and the NeRF Blender scenes write it."""

import math
from contextlib import suppress
from typing import Any

import numpy as np

from ugg4d.geometry.distortion import Distortion
from ugg4d.geometry.poses import OPENCV_TO_OPENGL
from ugg4d.io.cameras.records import CameraRecords, build_intrinsics
from ugg4d.io.files import make_natural_sort_key
from ugg4d.runtime.array_types import Pose

_PROJECTION_FLAGS = {
    "is_fisheye": "OPENCV_FISHEYE",
    "ftheta_p0": "FTHETA",
    "latlong": "EQUIRECTANGULAR",
    "equirectangular": "EQUIRECTANGULAR",
}
"""Maps instant-ngp's flags to nerfstudio's `camera_model` values."""

type Entry = dict[str, Any]


def read_transforms(record: Entry) -> CameraRecords:
    """Read the cameras, sorted by image name, in the file's world coordinates."""
    frames, held_out = record["frames"], record.get("test_frames", [])
    if not frames or not all(isinstance(frame, dict) for frame in [*frames, *held_out]):
        raise ValueError('"frames" is not a list of cameras')
    shared = {key: value for key, value in record.items() if not isinstance(value, list) or len(value) < 9}
    entries = [shared | frame for frame in [*frames, *held_out]]
    has_names = all(isinstance(entry.get("file_path"), str) for entry in entries)
    if has_names:
        entries.sort(key=lambda entry: make_natural_sort_key(entry["file_path"]))
    pinholes, sizes = zip(*map(_parse_pinhole, entries), strict=True)
    distortions = tuple(map(_parse_distortion, entries))
    calibrated = None not in pinholes
    if not calibrated and (any(pinholes) or any(distortions)):
        raise ValueError('a frame has no "fl_x" or "camera_angle_x"')
    return CameraRecords(
        c2w=np.stack([_parse_pose(entry) for entry in entries]) @ OPENCV_TO_OPENGL,
        intrinsics=build_intrinsics(np.array(pinholes)) if calibrated else None,
        image_sizes=None if None in sizes else np.array(sizes),
        square_pixels=sizes[0] == (1, 1) and "camera_angle_y" not in entries[0],
        distortion=distortions,
        shared_intrinsics=len({*zip(pinholes, sizes, distortions, strict=True)}) == 1,
        names=tuple(entry["file_path"] for entry in entries) if has_names else None,
        ordered=not has_names,
    )


def _get_number(entry: Entry, key: str) -> float | None:
    if entry.get(key) is None:
        return None
    with suppress(TypeError, ValueError):
        if math.isfinite(number := float(entry[key])):
            return number
    raise ValueError(f'"{key}" is {entry[key]!r:.40}, not a number')


def _parse_pose(entry: Entry) -> Pose:
    matrix = np.array(entry.get("transform_matrix", []), float)
    if matrix.shape not in ((4, 4), (3, 4), (16,)):
        raise ValueError(f'{entry.get("file_path", "a frame")!r:.80} has no 4 x 4 "transform_matrix"')
    return np.vstack([matrix.reshape(-1, 4), [0, 0, 0, 1]])[:4]


def _parse_pinhole(entry: Entry) -> tuple[tuple[float, ...] | None, tuple[float, float] | None]:
    """Return (fx, fy, cx, cy) and the image size that they refer to."""
    width, height = _get_number(entry, "w"), _get_number(entry, "h")
    fx, fy, cx, cy = (_get_number(entry, key) for key in ("fl_x", "fl_y", "cx", "cy"))
    angle_x, angle_y = _get_number(entry, "camera_angle_x"), _get_number(entry, "camera_angle_y")
    # JSON writers turn NaN into null, so a null is a lost value, unlike an omitted key, which has a default.
    values = {"fl_x": fx or angle_x, "fl_y": fy or angle_y, "cx": cx, "cy": cy}
    null_keys = [key for key, value in values.items() if key in entry and value is None]
    if null_keys and (values["fl_x"] or values["fl_y"]):
        raise ValueError(f'"{null_keys[0]}" is null: give a number, or remove the key to use its default')
    if width is None or height is None:
        if fx and cx is not None and cy is not None:
            return (fx, fy or fx, cx, cy), None
        if fx and not angle_x:
            raise ValueError('it has "fl_x", but neither "w" and "h" nor "cx" and "cy"')
        width, height, fx, fy, cx, cy = 1.0, 1.0, None, None, None, None
    fx, fy = fx or _compute_focal(angle_x, width), fy or _compute_focal(angle_y, height)
    if not (focal := fx or fy):
        return None, None
    centre = (width / 2 if cx is None else cx, height / 2 if cy is None else cy)
    return (focal, fy or focal, *centre), (width, height)


def _compute_focal(angle: float | None, side: float) -> float | None:
    if angle is not None and not 1e-6 < angle < math.pi:
        raise ValueError(f"a camera angle of {angle:g} is not in radians")
    return angle and side / 2 / math.tan(angle / 2)


def _parse_distortion(entry: Entry) -> Distortion | None:
    flagged = [model for key, model in _PROJECTION_FLAGS.items() if entry.get(key)]
    model = str(flagged[0] if flagged else entry.get("camera_model") or "OPENCV").strip().upper()
    # nerfstudio can also store the coefficients as a list, in this order.
    entry = dict(zip(("k1", "k2", "k3", "k4", "p1", "p2"), entry.get("distortion_params", ()), strict=False)) | entry
    keys = ("k1", "k2", "k3", "k4", "k5", "k6", "p1", "p2")
    k1, k2, k3, k4, k5, k6, p1, p2 = (_get_number(entry, key) or 0.0 for key in keys)
    if "FISHEYE" in model:
        return Distortion.from_coefficients(model, (k1, k2, k3, k4))
    if model in ("PINHOLE", "SIMPLE_PINHOLE", "OPENCV"):
        # Here k4 multiplies r^8, where OpenCV's k4 is in a denominator.
        model = "OPENCV with k4" if k4 else "FULL_OPENCV" if k3 else "OPENCV"
    return Distortion.from_coefficients(model, (k1, k2, p1, p2, k3, k4, k5, k6))
