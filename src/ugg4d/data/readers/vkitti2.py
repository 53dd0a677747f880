"""Virtual KITTI 2: a clip for each camera of each variant of each scene."""

from collections.abc import Set
from functools import partial
from pathlib import Path

import numpy as np

from ugg4d.data.clip import Clip
from ugg4d.data.layout import Layout, Openers
from ugg4d.data.readers.assembly import attach_cameras, list_numbered_images, open_depth_files
from ugg4d.io.cameras import read_cameras
from ugg4d.io.media.images import open_image_stack

_SKY_CENTIMETRES = 65500
_FPS = 10


def _find_clips(directory: Path, entries: Set[str]) -> Openers:
    if not {"frames", "extrinsic.txt"} <= entries:
        return {}
    return {path.name: partial(_read_clip, directory, path.name) for path in directory.glob("frames/rgb/Camera_*")}


def _read_clip(directory: Path, camera: str) -> Clip:
    records, images = read_cameras(directory / "extrinsic.txt"), list_numbered_images(directory / "frames/rgb" / camera)
    rows = {name: row for row, name in enumerate(records.names or ())}
    names = (f"depth_{number:05d}.png" for number in images)
    depth = open_depth_files(directory / "frames/depth" / camera, names, lambda cm: cm * (cm < _SKY_CENTIMETRES) / 100)
    timestamps = np.array(list(images)) / _FPS
    clip = Clip("", open_image_stack(list(images.values())), depth, timestamps=timestamps, metric=True)
    return attach_cameras(clip, records, np.array([rows.get(f"{camera}/{path.stem}", -1) for path in images.values()]))


LAYOUT = Layout("vkitti2", _find_clips)
