"""Saving and loading of the result directory. docs/conventions.md specifies the format."""

import json
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import fields
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from ugg4d.findings import Finding
from ugg4d.fusion.point_cloud import fuse_static_cloud
from ugg4d.geometry.viewport import limit_size, resize_image
from ugg4d.io.atomic import stage_directory
from ugg4d.io.files import get_relative_names, is_result, wrap_read_errors
from ugg4d.io.media.frame_files import format_frame_name, write_frames
from ugg4d.io.media.images import JpegFrames, open_image_stack
from ugg4d.io.media.mp4 import compute_frame_rate, write_mp4
from ugg4d.io.npy import read_stack, write_stack
from ugg4d.io.ply import write_ply
from ugg4d.io.preview import write_preview
from ugg4d.io.result_cameras import read_cameras, read_tracks, write_cameras, write_tracks
from ugg4d.io.result_migration import migrate_scene
from ugg4d.runtime.array_types import Sizes
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.stack import Stack
from ugg4d.runtime.threads import import_in_background
from ugg4d.scene_data import Candidate, Maps, Provenance, SceneData

FORMAT_VERSION = 3
_MAX_VIDEO_PIXELS = 3840 * 2160  # approximate limit of common decoders
_MAP_DTYPES = {"depth": np.float32, "confidence": np.float16, "motion": np.bool_}
_OPTIONAL_MASKS = ("masks", "fixed_depth")


def save_scene(scene: SceneData, directory: Path, *, overwrite: bool = False) -> Path:
    import_in_background("av")
    with stage_directory(directory, overwrite) as staging, ThreadPoolExecutor(1) as pool:
        if scene.provenance.generated:  # not in parallel, which would double peak memory for large frames
            size = limit_size(scene.image_size, _MAX_VIDEO_PIXELS)
            images = (resize_image(image, size) for image in scene.frames.get_reduced(size))
            timing: dict[str, Any] = {"timestamps": scene.timestamps, "audio": scene.audio}
            rate = compute_frame_rate(scene.timestamps)
            write_mp4(staging / "video.mp4", images, rate, crf=18, preset="superfast", **timing)
        future = pool.submit(_write_data, staging, scene)
        shot = scene.shot()
        cloud = fuse_static_cloud(scene, shot)
        write_ply(staging / "points.ply", cloud)
        write_preview(staging / "preview.mp4", scene, {int(scene.frame_shots[shot[0]]): cloud})
        future.result()
    return directory


def load_scene(directory: Path) -> SceneData:
    """Load a result. Frames and maps are read lazily."""
    if not is_result(directory):
        cause = "has no scene.json" if directory.is_dir() else "is not a directory"
        nested = sorted(directory.glob("*/scene.json"))
        hint = f"; try {nested[0].parent}" if nested else ""
        raise UserError(f"{directory} is not a ugg4d result: it {cause}{hint}")
    with _name_damaged_file(directory / "scene.json"):
        guard = _ReplacementGuard(directory.absolute())
        record = json.loads(guard.record)
        if (version := record["format_version"]) > FORMAT_VERSION:
            raise UserError(f"{directory} has format version {version}, which needs a newer ugg4d")
        scene = _read_scene(directory.absolute(), record, guard)
        return migrate_scene(scene) if version < 3 else scene


@contextmanager
def _name_damaged_file(path: Path) -> Iterator[None]:
    """Convert a read error into a UserError that names `path`, unless an inner block has named another file."""
    try:
        with wrap_read_errors(f"the result is damaged: {path}", "ugg4d wrote it"):
            yield
    except (KeyError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise UserError(f"the result is damaged: in {path}, {cause}") from error


def _read_maps(path: Path, dtype: type, frame_count: int) -> Stack:
    with _name_damaged_file(path):
        if len(stack := read_stack(path, dtype)) != frame_count:
            raise ValueError(f"it has {len(stack)} maps for {frame_count} frames")
    return stack


class _ReplacementGuard:
    """Makes lazy reads fail if another result has replaced the directory since it was loaded."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / "scene.json"
        self.record = self._path.read_bytes()
        self._is_unchanged = lru_cache(1)(lambda *cache_key: self._path.read_bytes() == self.record)

    def wrap[Value](self, read: Callable[..., Value]) -> Callable[..., Value]:
        def read_checked(*arguments: int) -> Value:
            try:
                return read(*arguments)
            finally:
                self._check_unchanged()

        return read_checked

    def _check_unchanged(self) -> None:
        stat = self._path.stat() if self._path.is_file() else None
        if stat is None or not self._is_unchanged(stat.st_ino, stat.st_mtime_ns, stat.st_size):
            raise UserError(f"{self._path.parent} was replaced or removed after it was loaded: load it again")


def _write_data(directory: Path, scene: SceneData) -> None:
    names: Any = scene.names
    if names and any(Path(name).is_absolute() for name in names):
        names = get_relative_names([Path(name) for name in names])
    masks = {} if scene.masks is None else {"masks": scene.masks}
    if scene.fixed_depth is not None and any(mask.any() for mask in scene.fixed_depth):
        masks["fixed_depth"] = scene.fixed_depth
    matte = scene.maps.matte if scene.maps.matte and any(mask.any() for mask in scene.maps.motion) else None
    record = {
        "format_version": FORMAT_VERSION,
        **_to_json_value(vars(scene.provenance), _remove_directory_prefix),
        **{name: getattr(scene, name) for name in ("verdict", "warnings", "units", "shots", "up", "ground")},
        "findings": [vars(finding) for finding in scene.findings],
        "tracks": None if scene.tracks is None else len(scene.tracks),
        **{name: name in masks for name in _OPTIONAL_MASKS},
        "matte": matte is not None,
        "audio": scene.audio is not None,
        "frames_hash": write_frames(directory / "frames", scene, range(len(scene))),
        "candidates": [_write_candidate(directory, candidate) for candidate in scene.candidates],
        "timestamps": scene.timestamps,
        "names": names,
    }
    (directory / "scene.json").write_text(json.dumps(_to_json_value(record), indent=1) + "\n")
    write_cameras(directory / "cameras.npz", scene)
    if scene.tracks is not None:
        write_tracks(directory / "tracks.npz", scene.tracks)
    for name, dtype in _MAP_DTYPES.items():
        write_stack(directory / f"{name}.npy", getattr(scene.maps, name), dtype)
    if scene.audio is not None:
        (directory / "audio.m4a").write_bytes(scene.audio)
    if matte is not None:
        write_stack(directory / "matte.npy", matte, np.uint8)
    for name, stack in masks.items():
        write_stack(directory / f"{name}.npy", stack, np.bool_)


def _read_scene(directory: Path, record: dict[str, Any], guard: _ReplacementGuard) -> SceneData:
    frame_count = len(record["timestamps"])
    with _name_damaged_file(directory / "cameras.npz"):
        cameras = read_cameras(directory / "cameras.npz", frame_count)
    with _name_damaged_file(directory / "tracks.npz"):
        tracks = None if record.get("tracks") is None else read_tracks(directory / "tracks.npz", frame_count)
    cameras.setdefault("frame_shots", np.searchsorted(record["shots"], np.arange(frame_count), "right"))
    dtypes = _MAP_DTYPES | ({"matte": np.uint8} if record.get("matte") else {})
    maps = {name: _read_maps(directory / f"{name}.npy", dtype, frame_count) for name, dtype in dtypes.items()}
    masks: dict[str, Any] = {
        name: _read_maps(directory / f"{name}.npy", np.bool_, frame_count)
        for name in _OPTIONAL_MASKS
        if record.get(name)
    }
    provenance = {field.name: record[field.name] for field in fields(Provenance) if field.name in record}
    unclassified = [vars(Finding("unclassified", message)) for message in record["warnings"]]
    sizes = cameras.pop("image_sizes", None)
    scene = SceneData(
        frames=_read_frames(directory / "frames", frame_count, record["generated"], sizes, guard),
        maps=Maps(**maps),
        timestamps=np.array(record["timestamps"], float),
        provenance=Provenance(**provenance),
        units=record["units"],
        names=record["names"] and tuple(record["names"]),
        candidates=tuple(_read_candidate(directory, entry, guard) for entry in record["candidates"]),
        tracks=tracks,
        verdict=record.get("verdict"),
        findings=tuple(Finding(**entry) for entry in record.get("findings", unclassified)),
        up=record.get("up", ()),
        ground=record.get("ground", ()),
        audio=(directory / "audio.m4a").read_bytes() if record.get("audio") else None,
        **masks,
        **cameras,
    )
    if list(scene.shots) != record["shots"]:
        raise ValueError(f"its shots {record['shots']} do not match its frames")
    return scene


def _read_frames(
    directory: Path, frame_count: int, lossless: bool, sizes: Sizes | None, guard: _ReplacementGuard
) -> Stack:
    """Open the frame files. Without `sizes` (format version 1), all frames have the size of the first."""
    paths = [directory / format_frame_name(frame, lossless) for frame in range(frame_count)]
    if missing := set(paths).difference(directory.glob("*")):
        raise UserError(f"the result is damaged: {min(missing)} is missing")
    files = open_image_stack(paths)
    get_size = None if sizes is None else lambda index: tuple(sizes[index].tolist())
    return JpegFrames(
        frame_count,
        guard.wrap(files.__getitem__),
        guard.wrap(files.read_jpeg),
        guard.wrap(files.read_reduced),
        get_size,
    )


def _get_candidate_path(directory: Path, window: int, index: int) -> Path:
    return directory / "candidates" / f"{window:04d}_{index:03d}.npz"


def _write_candidate(directory: Path, candidate: Candidate) -> dict[str, Any]:
    """Write the candidate's arrays, and return its entry for scene.json."""
    path = _get_candidate_path(directory, candidate.window, candidate.index)
    path.parent.mkdir(exist_ok=True)
    depth = np.asarray(candidate.depth, np.float32)
    np.savez(path, frames=candidate.frames, c2w=candidate.c2w, intrinsics=candidate.intrinsics, depth=depth)
    return {name: getattr(candidate, name) for name in ("window", "index", "scores", "won")}


def _read_candidate(directory: Path, entry: dict[str, Any], guard: _ReplacementGuard) -> Candidate:
    path = _get_candidate_path(directory, entry["window"], entry["index"])

    def read_depth(position: int) -> np.ndarray:
        with _name_damaged_file(path), np.load(path) as arrays:
            return arrays["depth"][position]

    with _name_damaged_file(path), np.load(path) as arrays:
        frames, c2w, intrinsics = arrays["frames"], arrays["c2w"], arrays["intrinsics"]
    scores = {name: math.inf if score is None else score for name, score in entry["scores"].items()}
    depth = Stack(len(frames), guard.wrap(read_depth))
    return Candidate(entry["window"], entry["index"], frames, c2w, intrinsics, depth, scores, (*entry["won"],))


def _remove_directory_prefix(text: str) -> str:
    """Reduce an absolute path to its file name: results are shared, and a path can identify the user."""
    return Path(text).name if Path(text).is_absolute() else text


def _to_json_value(value: Any, transform_text: Callable[[str], str] = str) -> Any:
    """Convert `value` to strict JSON types. Non-finite numbers become None."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _to_json_value(item, transform_text) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item, transform_text) for item in value]
    if isinstance(value, str | os.PathLike):
        return transform_text(os.fspath(value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
