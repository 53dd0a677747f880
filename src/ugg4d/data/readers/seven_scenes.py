"""7-Scenes. The raw depth is in the depth sensor's frame, and is registered to the colour camera on reading."""

from collections.abc import Set
from functools import partial
from pathlib import Path

import numpy as np

from ugg4d.data.clip import Clip
from ugg4d.data.layout import Layout, Openers
from ugg4d.data.readers.assembly import attach_cameras, build_shared_cameras, open_depth_files
from ugg4d.geometry.poses import make_poses, to_rotation_matrix, transform_points
from ugg4d.geometry.projection import project_points, resize_intrinsics, unproject_depth
from ugg4d.io.association import parse_frame_number
from ugg4d.io.cameras.records import build_intrinsics
from ugg4d.io.media.images import open_image_stack
from ugg4d.io.text import read_text
from ugg4d.runtime.array_types import Map

_SIZE, _FPS = (640, 480), 30
_COLOUR_PINHOLE = (525, 525, 320.5, 240.5)
_DEPTH_FOCAL = 585
_DEPTH_TO_COLOUR = make_poses(
    to_rotation_matrix(np.array([0.008161, -0.007893, -0.002709])), np.array([-0.025559, 0.000101, 0.002032])
)
"""LIRIS's calibration of a Kinect, which published results on this dataset use."""
_MAX_DEPTH = 10


def _find_clips(directory: Path, entries: Set[str]) -> Openers:
    is_clip = {"frame-000000.color.png", "frame-000000.pose.txt"} <= entries
    return {"": partial(_read_clip, directory)} if is_clip else {}


def _read_clip(directory: Path) -> Clip:
    paths = sorted(directory.glob("frame-*.color.png"))
    stems = [path.name.removesuffix(".color.png") for path in paths]
    c2w = np.array([read_text(directory / f"{stem}.pose.txt").split() for stem in stems], float).reshape(-1, 4, 4)
    depth = open_depth_files(directory, (f"{stem}.depth.png" for stem in stems), _register_depth)
    timestamps = np.array([parse_frame_number(stem) for stem in stems]) / _FPS
    clip = Clip("", open_image_stack(paths), depth, timestamps=timestamps, metric=True)
    return attach_cameras(clip, build_shared_cameras(c2w, len(c2w), _COLOUR_PINHOLE, _SIZE))


def _register_depth(millimetres: Map) -> Map:
    """Reproject depth into the colour camera with a z-buffer. 0 and 65535 mark invalid measurements."""
    height, width = millimetres.shape
    intrinsics = build_intrinsics(np.array([_COLOUR_PINHOLE, (_DEPTH_FOCAL, _DEPTH_FOCAL, *_COLOUR_PINHOLE[2:])]))
    colour, sensor = resize_intrinsics(intrinsics, _SIZE, (width, height))
    metres = millimetres / 1000
    points = transform_points(_DEPTH_TO_COLOUR, unproject_depth(metres, sensor)[(metres > 0) & (metres < _MAX_DEPTH)])
    x, y = np.floor(project_points(points, colour)).astype(int).T
    inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    nearest = np.full(height * width, np.inf, np.float32)
    np.minimum.at(nearest, (y * width + x)[inside], points[inside, 2])
    return np.nan_to_num(nearest, posinf=0).reshape(height, width)


LAYOUT = Layout("7scenes", _find_clips, fps=15)
