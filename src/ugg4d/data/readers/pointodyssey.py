"""PointOdyssey, version 1.2."""

from collections.abc import Set
from functools import partial
from pathlib import Path

import numpy as np

from ugg4d.data.clip import Clip
from ugg4d.data.layout import Layout, Openers
from ugg4d.data.readers.assembly import attach_cameras, list_numbered_images, open_depth_files
from ugg4d.geometry.poses import invert_poses
from ugg4d.io.cameras import CameraRecords
from ugg4d.io.media.images import open_image_stack
from ugg4d.runtime.errors import UserError

_METRES_PER_CODE = 1000 / 65535
_FPS = 30


def _find_clips(directory: Path, entries: Set[str]) -> Openers:
    return {"": partial(_read_clip, directory)} if "rgbs" in entries and entries & {"anno.npz", "annot.npz"} else {}


def _read_clip(directory: Path) -> Clip:
    if not (directory / "anno.npz").is_file():
        reason = "versions before 1.2 use other camera and depth conventions"
        raise UserError(f"found annot.npz instead of anno.npz: {reason}")
    with np.load(directory / "anno.npz") as file:
        w2c, intrinsics = file["extrinsics"].astype(float), file["intrinsics"].astype(float)
    records = CameraRecords(c2w=invert_poses(w2c), intrinsics=intrinsics)
    images = list_numbered_images(directory / "rgbs")
    names = (f"depth_{number:05d}.png" for number in images)
    depth = open_depth_files(directory / "depths", names, lambda codes: codes * (codes < 65535) * _METRES_PER_CODE)
    numbers = np.array(list(images))
    clip = Clip("", open_image_stack(list(images.values())), depth, timestamps=numbers / _FPS, metric=True)
    return attach_cameras(clip, records, numbers)


LAYOUT = Layout("pointodyssey", _find_clips, fps=15)
