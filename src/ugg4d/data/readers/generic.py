"""The `clips` and `videos` layouts: clip directories, saved results, videos and images. See docs/data.md."""

import os
import warnings
from collections.abc import Iterable, Set
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ugg4d.data.clip import Clip
from ugg4d.data.layout import Layout, Openers
from ugg4d.data.readers.assembly import attach_cameras, to_frame_source
from ugg4d.io.association import match_frames
from ugg4d.io.cameras import CameraRecords, read_cameras
from ugg4d.io.depth import DepthRecords, read_depth
from ugg4d.io.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, parse_timestamps
from ugg4d.io.media.frame_source import FrameSource, open_video
from ugg4d.io.media.image_discovery import find_images
from ugg4d.io.media.images import open_image_stack
from ugg4d.io.text import read_json, read_text
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.stack import Stack
from ugg4d.scene import Scene

FORMAT_VERSION = 1
_FRAME_ENTRIES = frozenset({"rgb", "images", "frames"})
_CAMERA_ENTRIES = ("cameras.npz", "transforms.json", "sparse", "colmap")
_DEPTH_ENTRIES = ("depth", "depths", "depth.npy")


def is_clip_directory(directory: Path, entries: Set[str]) -> bool:
    if entries & {"clip.json", "scene.json"} or _find_rgb_video(entries):
        return True
    candidates = (directory / name for name in entries & _FRAME_ENTRIES)
    return any(_has_images(os.listdir(path)) for path in candidates if path.is_dir())  # noqa: PTH208 (names only)


def _has_images(names: Iterable[str]) -> bool:
    return any(Path(name).suffix.lower() in IMAGE_SUFFIXES for name in names)


def _select_videos(names: Set[str]) -> list[str]:
    return sorted(name for name in names if "." + name.rpartition(".")[2].lower() in VIDEO_SUFFIXES)


def _find_rgb_video(entries: Set[str]) -> str | None:
    return next((name for name in _select_videos(entries) if Path(name).stem == "rgb"), None)


def _find_clips(directory: Path, entries: Set[str]) -> Openers:
    if "scene.json" in entries:
        return _find_shots(directory)
    if is_clip_directory(directory, entries):
        return {"": partial(_read_clip_directory, directory)}
    return _find_videos(directory, entries)


def _find_videos(directory: Path, entries: Set[str]) -> Openers:
    return {name: partial(_read_video, directory / name) for name in _select_videos(entries)}


def _find_videos_or_images(directory: Path, entries: Set[str]) -> Openers:
    """Find the videos in `directory`, or one clip if it contains only images."""
    if _has_images(entries) and not _select_videos(entries) and not any(map(Path.is_dir, directory.iterdir())):
        return {"": partial(_read_clip_directory, directory)}
    return _find_videos(directory, entries)


def _find_shots(directory: Path) -> Openers:
    """Each shot of a result is a separate clip, because it has its own world frame."""
    try:
        shot_count = len(read_json(directory / "scene.json")["shots"])
    except (UserError, KeyError, TypeError):
        shot_count = 1  # Opening the clip reports the error.
    return {f"shot-{n}" if shot_count > 1 else "": partial(_read_result, directory, n) for n in range(shot_count)}


def _read_result(directory: Path, shot: int) -> Clip:
    scene = Scene.load(directory)
    if not (frame_indices := scene.select_trusted(scene.shot(shot))):
        raise UserError("no frame of the clip is trusted")
    if untrusted_count := len(scene.shot(shot)) - len(frame_indices):
        warnings.warn(f"left out {untrusted_count} of the frames of {directory}, as they are not trusted", stacklevel=1)
    if np.ptp(scene.image_sizes[frame_indices], axis=0).any():
        raise UserError("the clip's frames differ in size")
    clip = Clip("", scene.frames, scene.depth, scene.c2w, scene.intrinsics, scene.timestamps)
    caption = _read_caption(directory / "caption.txt")
    return replace(clip, caption=caption, metric=scene.units == "metric").take(frame_indices)


def _read_video(path: Path) -> Clip:
    frames, timestamps = open_video(path)
    return Clip("", frames, timestamps=timestamps, caption=_read_caption(path.with_suffix(".txt")))


def _read_caption(path: Path) -> str | None:
    return read_text(path).strip() or None if path.is_file() else None


def _read_clip_directory(directory: Path) -> Clip:
    entries = {path.name for path in directory.iterdir()}
    record = read_json(directory / "clip.json") if "clip.json" in entries else {}
    if (version := record.get("format_version", 1)) > FORMAT_VERSION:
        raise UserError(f"clip.json has format version {version}, which needs a newer ugg4d")
    source = _open_frames(directory, entries)
    cameras = _read_clip_cameras(directory, entries, record)
    depth_name = next((name for name in _DEPTH_ENTRIES if name in entries), None)
    depth = None if depth_name is None else read_depth(directory / depth_name, record.get("depth_unit_m"))
    timestamps = source.timestamps
    if "timestamps" in record:
        timestamps = np.array(record["timestamps"], float)
    elif "fps" in record:
        timestamps = source.input_indices / record["fps"]
    metric = any(records and records.metric for records in (cameras, depth))
    clip = Clip(
        "",
        source.frames,
        None if depth is None else _match_depth_to_frames(depth, source),
        timestamps=timestamps,
        caption=record.get("caption") or _read_caption(directory / "caption.txt"),
        metric=bool(record.get("metric", metric)),
        translates=record.get("translates"),
    )
    return clip if cameras is None else attach_cameras(clip, cameras, cameras.match_rows(source))


def _open_frames(directory: Path, entries: Set[str]) -> FrameSource:
    if video := _find_rgb_video(entries):
        return to_frame_source(*open_video(directory / video))
    paths = find_images(directory)
    return to_frame_source(open_image_stack(paths, stretch=True), parse_timestamps(paths), paths)


def _read_clip_cameras(directory: Path, entries: Set[str], record: dict[str, Any]) -> CameraRecords | None:
    if record.keys() & {"c2w", "K", "intrinsics"}:
        return replace(read_cameras(directory / "clip.json"), in_memory=True, source="clip.json")
    return read_cameras(directory) if entries & set(_CAMERA_ENTRIES) else None


def _match_depth_to_frames(records: DepthRecords, source: FrameSource) -> Stack:
    rows = match_frames(records, source, "depth maps")
    unknown = np.zeros(source.size[::-1], np.float32)
    return Stack(len(rows), lambda index: records.maps[rows[index]] if rows[index] >= 0 else unknown)


CLIPS = Layout("clips", _find_clips, fps=15, nested=True)
VIDEOS = Layout("videos", _find_videos_or_images, fps=15, nested=True)
