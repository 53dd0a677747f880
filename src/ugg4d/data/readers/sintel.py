"""MPI Sintel's training sequences with their depth and cameras: the final pass, or else the clean one."""

from collections.abc import Set
from functools import partial
from pathlib import Path

import numpy as np

from ugg4d.data.clip import Clip
from ugg4d.data.layout import Layout, Openers
from ugg4d.data.readers.assembly import attach_cameras, list_numbered_images, open_depth_files
from ugg4d.io.cameras.sintel import read_sintel
from ugg4d.io.media.images import open_image_stack

_FPS = 24


def _find_clips(directory: Path, entries: Set[str]) -> Openers:
    rendering = next((name for name in ("final", "clean") if name in entries), None)
    if rendering is None or "camdata_left" not in entries:
        return {}
    return {path.name: partial(_read_clip, path) for path in (directory / rendering).iterdir() if path.is_dir()}


def _read_clip(directory: Path) -> Clip:
    root, images = directory.parents[1], list_numbered_images(directory)
    paths = list(images.values())
    depth = open_depth_files(root / "depth" / directory.name, (f"{path.stem}.dpt" for path in paths), np.asarray)
    records = read_sintel([root / "camdata_left" / directory.name / f"{path.stem}.cam" for path in paths])
    timestamps = (np.array(list(images)) - 1) / _FPS
    return attach_cameras(Clip("", open_image_stack(paths), depth, timestamps=timestamps, metric=True), records)


LAYOUT = Layout("sintel", _find_clips)
