"""Cameras as plain arrays: in memory, in .npz and .npy files, and in JSON such as a clip's clip.json."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ugg4d.io.cameras.records import CameraRecords
from ugg4d.io.depth.formats import read_npy_header
from ugg4d.io.limits import MAX_CAMERA_BYTES
from ugg4d.observation import Observation, to_numpy
from ugg4d.runtime.errors import UserError, suggest_name

_KEYS = ("c2w", "intrinsics", "K", "image_size", "image_sizes", "timestamps")


def read_npz(path: Path) -> CameraRecords:
    with zipfile.ZipFile(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        record = dict.fromkeys(members)
        for key in members.keys() & _KEYS:
            with archive.open(members[key]) as file:
                record[key] = _read_array(file)
    return from_mapping(record)


def check_keys(record: Mapping[str, Any]) -> None:
    """Reject unknown keys in a caller's mapping. Only files may contain entries other than cameras."""
    valid_keys = [*_KEYS, "metric"]
    if unknown := next((key for key in record if key not in valid_keys), None):
        raise UserError(f"cameras have no key {unknown!r}; {suggest_name(unknown, valid_keys)}")
    if record.get("K") is not None and record.get("intrinsics") is not None:
        raise UserError("the camera key K is an alias of intrinsics: give only one of them")


def read_npy(path: Path) -> CameraRecords:
    with path.open("rb") as file:
        return from_array(_read_array(file))


def from_array(matrices: Any) -> CameraRecords:
    """Interpret `matrices` as intrinsics if they are 3 x 3, and otherwise as poses."""
    present = [row for row in (matrices.values() if isinstance(matrices, Mapping) else matrices) if row is not None]
    is_intrinsics = bool(present) and to_numpy(present[0]).shape[-1:] == (3,)
    return from_mapping({"intrinsics" if is_intrinsics else "c2w": matrices})


def from_mapping(record: Mapping[Any, Any]) -> CameraRecords:
    """Read the keys `c2w` and `intrinsics` (or `K`), each in any form that Observation accepts."""
    c2w, intrinsics = record.get("c2w"), record.get("K" if record.get("intrinsics") is None else "intrinsics")
    if c2w is None and intrinsics is None:
        keys = ", ".join(str(key) for key in list(record)[:8])[:120] or "nothing"
        raise ValueError(f"it needs c2w, intrinsics or both, and has {keys}")
    for key in ("intrinsics", "image_size", "timestamps"):
        misspelt = [other for other in record if other not in _KEYS and other.lower().rstrip("s") == key.rstrip("s")]
        if misspelt and key not in record:
            raise ValueError(f"it has {misspelt[0]!r}, which is read only under the name {key}")
    if _is_single_matrix(c2w):
        c2w = [c2w]
    if not isinstance(intrinsics, Mapping | None) and len(intrinsics) == 1:
        intrinsics = intrinsics[0]
    shared_intrinsics = _is_single_matrix(intrinsics)
    try:
        observation = Observation(c2w=c2w, intrinsics=intrinsics, timestamps=record.get("timestamps"))
    except UserError as error:
        raise ValueError(error) from None
    times = observation.timestamps
    if times is not None and (times.ndim != 1 or not np.isfinite(times).all()):
        raise ValueError("timestamps must be one finite number per camera")
    per_frame = [c2w, None if shared_intrinsics else intrinsics]
    is_indexed = all(isinstance(value, Mapping | None) for value in per_frame)
    return CameraRecords(
        c2w=None if c2w is None else observation.c2w,
        intrinsics=None if intrinsics is None else observation.intrinsics,
        image_sizes=_parse_image_sizes(record.get("image_sizes", record.get("image_size")), observation.length),
        shared_intrinsics=shared_intrinsics,
        timestamps=times,
        input_indices=np.arange(observation.length) if is_indexed else None,
        metric=bool(record.get("metric") == 1),
    )


def _is_single_matrix(value: Any) -> bool:
    if isinstance(value, Mapping | None) or not len(value) or value[0] is None:
        return False
    return to_numpy(value[0]).ndim == 1


def _parse_image_sizes(size: Any, count: int) -> np.ndarray | None:
    if size is not None and to_numpy(size).shape not in ((2,), (count, 2)):
        raise ValueError(f"image_size must be (width, height), but has shape {list(to_numpy(size).shape)}")
    return None if size is None else np.broadcast_to(to_numpy(size).astype(float), (count, 2))


def _read_array(file: Any) -> np.ndarray:
    shape, _, dtype = read_npy_header(file)
    if np.prod(np.array(shape, float).clip(1)) * 8 > MAX_CAMERA_BYTES or dtype.kind not in "fiu":
        raise ValueError(f"it has an array of {dtype} with shape {list(shape)}")
    file.seek(0)
    return np.lib.format.read_array(file)
