"""TUM RGB-D and Bonn RGB-D Dynamic. Colour, depth and poses have separate timestamps."""

from collections.abc import Set
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ugg4d.data.clip import Clip
from ugg4d.data.layout import Layout, Openers
from ugg4d.data.readers.assembly import attach_cameras, build_shared_cameras, to_frame_source
from ugg4d.geometry.distortion import Distortion
from ugg4d.geometry.poses import interpolate_poses, make_poses, project_to_rotation
from ugg4d.io.association import match_frames
from ugg4d.io.cameras import read_cameras
from ugg4d.io.depth import DepthRecords, read_depth_file
from ugg4d.io.media.images import open_image_stack
from ugg4d.io.text import read_lines, read_text
from ugg4d.runtime.array_types import Series
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.stack import Stack

_SIZE = (640, 480)
_CAMERAS = {
    "freiburg1": ((517.3, 516.5, 318.6, 255.3), (0.2624, -0.9531, -0.0054, 0.0026, 1.1633)),
    "freiburg2": ((520.9, 521.0, 325.1, 249.7), (0.2312, -0.7849, -0.0033, -0.0001, 0.9172)),
    "freiburg3": ((535.4, 539.2, 320.1, 247.6), ()),
    "rgbd_bonn": ((542.822841, 542.576870, 315.593520, 237.756098), (0.039903, -0.099343, -0.000730, -0.000144)),
}
"""(fx, fy, cx, cy) with pixel centres at integer coordinates, and (k1, k2, p1, p2, k3)."""

_BONN_AXES = make_poses(np.array([[-1, 0, 0], [0, 0, 1], [0, 1, 0]]), np.zeros(3))
_BONN_CAMERA_TO_MARKER = make_poses(
    project_to_rotation(np.array([[1.0157, 0.1828, -0.2389], [0.0009, -0.8431, -0.6413], [-0.3009, 0.6147, -0.8085]])),
    np.array([0.0113, -0.0098, 0.0111]),
)


def _find_clips(directory: Path, entries: Set[str], bonn: bool) -> Openers:
    is_sequence = {"rgb", "rgb.txt", "depth.txt"} <= entries and ("rgbd_bonn" in directory.name) == bonn
    return {"": partial(_read_clip, directory)} if is_sequence else {}


def _read_clip(directory: Path) -> Clip:
    """Keep the frames that have depth and a pose within 0.02 s."""
    (times, images), (depth_times, maps) = (_read_listing(directory / name) for name in ("rgb.txt", "depth.txt"))
    source = to_frame_source(open_image_stack(images), times, images)
    depth = Stack(len(maps), lambda index: read_depth_file(maps[index], 1 / 5000))
    rows = match_frames(DepthRecords(maps=depth, timestamps=depth_times), source, "depth maps")
    clip, valid = Clip("", source.frames, depth.take(rows), timestamps=times, metric=True), rows >= 0
    if (directory / "groundtruth.txt").is_file():
        ground_truth = read_cameras(directory / "groundtruth.txt")
        assert ground_truth.timestamps is not None and ground_truth.c2w is not None
        valid &= match_frames(ground_truth, source, "poses") >= 0
        c2w = interpolate_poses(times, ground_truth.timestamps, ground_truth.c2w)
        if "rgbd_bonn" in directory.name:
            # Bonn's poses are those of the motion capture markers on the camera.
            c2w = _BONN_AXES @ c2w @ _BONN_AXES @ _BONN_CAMERA_TO_MARKER
        clip = replace(clip, c2w=c2w)
    clip = clip.take(np.flatnonzero(valid))
    label = directory.name + read_text(directory / "rgb.txt")[:200]
    for name, (pinhole, distortion) in _CAMERAS.items():
        if name in label:
            model = Distortion.from_coefficients("FULL_OPENCV", distortion)
            records = build_shared_cameras(clip.c2w, len(clip), np.add(pinhole, (0, 0, 0.5, 0.5)), _SIZE, model)
            return attach_cameras(clip, records)
    return clip


def _read_listing(path: Path) -> tuple[Series, list[Path]]:
    """Return the timestamps and paths of the listed files that exist."""
    lines = [line.split() for _, line in read_lines(path) if not line.startswith("#")]
    entries = [(float(time), path.parent / name) for time, name in lines if (path.parent / name).is_file()]
    if not entries:
        raise UserError(f"none of the files listed in {path.name} exists")
    return np.array([time for time, _ in entries]), [file for _, file in entries]


TUM = Layout("tum", partial(_find_clips, bonn=False), fps=15)
BONN = Layout("bonn", partial(_find_clips, bonn=True), fps=15)
