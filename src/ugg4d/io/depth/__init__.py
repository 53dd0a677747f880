"""Depth maps from files, directories and arrays: float32 along the optical axis, 0 where unknown."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ugg4d.io.association import FrameRecords, parse_name_labels
from ugg4d.io.depth.formats import (
    DEPTH_SUFFIXES,
    infer_stack_shape,
    is_marked_undistorted,
    read_raw_maps,
    read_single_map,
)
from ugg4d.io.files import is_result, list_files, require_existing_path
from ugg4d.io.limits import check_length
from ugg4d.io.media.frame_source import is_path
from ugg4d.io.result import load_scene
from ugg4d.io.text import read_json
from ugg4d.observation import to_numpy
from ugg4d.runtime.array_types import Map, Sizes
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.stack import Stack
from ugg4d.scene_data import SceneData

_MILLIMETRES = 0.001
_TUM_UNIT = 1 / 5000


@dataclass(frozen=True, kw_only=True)
class DepthRecords(FrameRecords):
    maps: Stack
    """Read lazily."""
    image_sizes: Sizes | None = None
    """Sizes of the frames that the maps cover, if the map shapes do not imply them."""
    undistorted: bool = False
    """Whether the maps are known to be undistorted already."""
    blank_rows: tuple[int, ...] = ()
    """Rows that are placeholders for a None in the caller's list."""

    def __len__(self) -> int:
        return len(self.maps)


def read_depth_file(path: str | Path, unit: float | None = None) -> Map:
    """Read one map, multiplied by `unit`. By default, 16-bit values are millimetres and others are unscaled."""
    return _convert_to_depth(read_single_map(require_existing_path(path)), unit)


def read_depth(source: Any, unit: float | None = None) -> DepthRecords:
    """Read depth from a file, a directory, a list of files, a result, arrays, or a dict keyed by frame index."""
    if isinstance(source, SceneData):
        return _from_scene(source, unit)
    if isinstance(source, list | tuple) and source and all(map(is_path, source)):
        return _from_files([require_existing_path(name) for name in source], unit, "the list of depth files")
    if not is_path(source):
        return _from_memory(source, unit)
    path = require_existing_path(source)
    if is_result(path):
        return _from_scene(load_scene(path), unit)
    if path.is_dir():
        return _from_files(_find_files(path), unit, str(path))
    if path.name == "depth.npy" and path.with_name("scene.json").is_file():
        scene = load_scene(path.parent)
        return _make_records(scene.maps.depth, unit, **_get_scene_geometry(scene), source=str(path))
    raw_maps = read_raw_maps(path)
    if len(raw_maps) == 1:
        return _from_files([path], unit, str(path))
    return _make_records(raw_maps, unit, source=str(path))


def _make_records(raw_maps: Stack, unit: float | None, **labels: Any) -> DepthRecords:
    check_length(len(raw_maps), labels.get("source", "the depth"))
    labels.setdefault("metric", unit is not None or _is_16_bit(raw_maps.dtype))
    return DepthRecords(maps=raw_maps.map(lambda values: _convert_to_depth(values, unit)), **labels)


def _convert_to_depth(values: np.ndarray, unit: float | None) -> Map:
    valid = np.isfinite(values) & (values > 0)
    if _is_16_bit(values.dtype):
        # Sensors mark invalid readings with either 65535 or 0.
        valid &= values < 65535
        unit = unit or _MILLIMETRES
    with np.errstate(over="ignore", invalid="ignore"):
        depth = (values if unit is None else values * np.float64(unit)).astype(np.float32)
    return np.where(valid & np.isfinite(depth), depth, np.float32(0))


def _is_16_bit(dtype: np.dtype) -> bool:
    return dtype.kind == "u" and dtype.itemsize == 2


def _get_scene_geometry(scene: SceneData) -> dict[str, Any]:
    return {"image_sizes": scene.image_sizes, "undistorted": scene.distortion is not None}


def _from_scene(scene: SceneData, unit: float | None) -> DepthRecords:
    return _make_records(scene.maps.depth, unit, **_get_scene_geometry(scene), **FrameRecords.get_scene_labels(scene))


def _from_memory(source: Any, unit: float | None) -> DepthRecords:
    if isinstance(source, Stack):
        return _make_records(source, unit)
    if not isinstance(source, Mapping | list | tuple):
        values = to_numpy(source)
        return _make_records(Stack.wrap(values.reshape(infer_stack_shape(values.shape, values.dtype, "depth"))), unit)
    items = source.items() if isinstance(source, Mapping) else enumerate(source)
    entries = {frame: _load_map(entry) for frame, entry in items if entry is not None}
    if not entries or not all(isinstance(frame, int | np.integer) and frame >= 0 for frame in entries):
        raise UserError("depth must be a path, one or more maps, or a dict from frame index to map")
    if isinstance(source, Mapping):
        return _make_records(Stack.wrap(list(entries.values())), unit, input_indices=np.array(list(entries)))
    blank = np.zeros_like(next(iter(entries.values())))
    maps = Stack.wrap([entries.get(row, blank) for row in range(len(source))])
    return _make_records(maps, unit, blank_rows=tuple(row for row in range(len(source)) if row not in entries))


def _load_map(entry: Any) -> np.ndarray:
    values = read_single_map(require_existing_path(entry)) if is_path(entry) else to_numpy(entry)
    count, *shape = infer_stack_shape(values.shape, values.dtype, "a depth map")
    if count != 1:
        raise UserError(f"a depth map must be [H,W], not {list(values.shape)}")
    return values.reshape(shape)


def _find_files(directory: Path) -> list[Path]:
    depth_directory = next((directory / name for name in ("depth", "depths") if (directory / name).is_dir()), directory)
    paths = list_files(depth_directory, DEPTH_SUFFIXES)
    paths = [path for path in paths if "depth" in path.stem.lower()] or paths
    if not paths:
        raise UserError(f"{depth_directory} contains no depth files ({', '.join(DEPTH_SUFFIXES)})")
    # Depth estimators save a PNG visualisation next to each map, so PNG loses a tie.
    counts = Counter(path.suffix.lower() for path in paths)
    best_suffix = max(counts, key=lambda suffix: (counts[suffix], suffix != ".png"))
    return [path for path in paths if path.suffix.lower() == best_suffix]


def _from_files(paths: Sequence[Path], unit: float | None, source: str) -> DepthRecords:
    absolute = [path.absolute() for path in paths]
    first = read_single_map(absolute[0])
    labels = parse_name_labels(paths) | {"undistorted": is_marked_undistorted(absolute[0])}
    if not unit and _is_16_bit(first.dtype):
        labels |= _find_dataset_unit(absolute[0], labels["timestamps"] is not None)
    maps = Stack(len(paths), lambda index: read_single_map(absolute[index]))
    names = tuple(path.with_suffix("").as_posix() for path in absolute)
    return _make_records(maps, labels.pop("unit", unit), names=names, source=source, **labels)


def _find_dataset_unit(path: Path, named_by_time: bool) -> dict[str, Any]:
    """Return the `unit` and `metric` fields that the dataset containing the 16-bit file `path` specifies."""
    dataset = path.parent.parent
    if named_by_time and (dataset / "depth.txt").is_file():
        return {"unit": _TUM_UNIT}
    if (dataset / "clip.json").is_file():
        record = read_json(dataset / "clip.json")
        if isinstance(record, dict) and isinstance(unit := record.get("depth_unit_m"), float | int):
            return {"unit": unit, "metric": bool(record.get("metric", True))}
    return {}
