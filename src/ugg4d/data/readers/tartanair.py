"""TartanAir, version 1: the left camera of each trajectory."""

from collections.abc import Set
from functools import partial
from pathlib import Path

import numpy as np

from ugg4d.data.clip import Clip
from ugg4d.data.layout import Layout, Openers
from ugg4d.data.readers.assembly import attach_cameras, build_shared_cameras, list_numbered_images, open_depth_files
from ugg4d.io.cameras import read_cameras
from ugg4d.io.media.images import open_image_stack

_SKY_METRES = 1000


def _find_clips(directory: Path, entries: Set[str]) -> Openers:
    return {"": partial(_read_clip, directory)} if {"image_left", "pose_left.txt"} <= entries else {}


def _read_clip(directory: Path) -> Clip:
    images, c2w = list_numbered_images(directory / "image_left"), read_cameras(directory / "pose_left.txt").c2w
    assert c2w is not None
    names = (f"{path.stem}_depth.npy" for path in images.values())
    depth = open_depth_files(directory / "depth_left", names, lambda metres: np.where(metres < _SKY_METRES, metres, 0))
    clip = Clip("", open_image_stack(list(images.values())), depth, metric=True)
    records = build_shared_cameras(c2w, len(c2w), (320, 320, 320, 240), (640, 480))
    return attach_cameras(clip, records, np.array(list(images)))


LAYOUT = Layout("tartanair", _find_clips, reversible=True)
