"""SpatialVID: the annotated frames of each video. Cameras and depth are estimates, and are not metric."""

import tempfile
import zipfile
from collections.abc import Set
from functools import partial
from pathlib import Path

import numpy as np

from ugg4d.data.clip import Clip
from ugg4d.data.layout import Layout, Openers
from ugg4d.data.readers.assembly import attach_cameras
from ugg4d.geometry.poses import invert_poses
from ugg4d.io.cameras import CameraRecords
from ugg4d.io.cameras.records import build_intrinsics, build_poses_from_quaternions
from ugg4d.io.depth.formats import read_single_map
from ugg4d.io.files import make_natural_sort_key
from ugg4d.io.media.frame_source import open_video
from ugg4d.io.text import read_json, read_lines
from ugg4d.runtime.array_types import Map
from ugg4d.runtime.stack import Stack

_MIN_DEPTH, _MAX_DEPTH = 1e-3, 100


def _find_clips(directory: Path, entries: Set[str]) -> Openers:
    return {"": partial(_read_clip, directory)} if {"poses.npy", "intrinsics.npy", "indexes.txt"} <= entries else {}


def _read_clip(directory: Path) -> Clip:
    root, name = directory.parents[2], f"{directory.parent.name}/{directory.name}"
    lines = (line.split() for _, line in read_lines(directory / "indexes.txt") if not line.startswith("#"))
    numbers = np.array([int(fields[1]) for fields in lines if len(fields) == 2])
    frames, timestamps = open_video(root / f"videos/{name}.mp4")
    archive, caption = root / f"depths/{name}.zip", directory / "caption.json"
    depth = _open_depth_archive(archive) if archive.is_file() else None
    description = read_json(caption).get("SceneDescription") if caption.is_file() else None
    clip = Clip("", frames.take(numbers), depth, timestamps=timestamps[numbers], caption=description)
    poses, fractions = (np.load(directory / file).astype(float) for file in ("poses.npy", "intrinsics.npy"))
    c2w = invert_poses(build_poses_from_quaternions(poses[:, 3:], poses[:, :3]))
    records = CameraRecords(c2w=c2w, intrinsics=build_intrinsics(fractions), image_sizes=np.ones((len(c2w), 2)))
    return attach_cameras(clip, records)


def _open_depth_archive(path: Path) -> Stack:
    with zipfile.ZipFile(path) as archive:
        members = sorted((name for name in archive.namelist() if name.endswith(".exr")), key=make_natural_sort_key)

    def read_member(index: int) -> Map:
        with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory() as directory:
            inverse_depth = read_single_map(Path(archive.extract(members[index], directory))).astype(np.float32)
        valid = (inverse_depth > 1 / _MAX_DEPTH) & (inverse_depth < 1 / _MIN_DEPTH)
        return np.divide(1, inverse_depth, out=np.zeros_like(inverse_depth), where=valid)

    return Stack(len(members), read_member)


LAYOUT = Layout("spatialvid", _find_clips)
