"""DL3DV-10K: transforms.json describes the 4K frames, and any of the four resolutions may be present."""

import re
from collections.abc import Set
from functools import partial
from pathlib import Path

import numpy as np

from ugg4d.data.clip import Clip
from ugg4d.data.layout import Layout, Openers
from ugg4d.data.readers.assembly import attach_cameras, list_numbered_images
from ugg4d.io.association import parse_frame_number
from ugg4d.io.cameras import read_cameras
from ugg4d.io.media.images import open_image_stack

_EDITIONS = ("images", "images_2", "images_4", "images_8")


def _find_clips(directory: Path, entries: Set[str]) -> Openers:
    edition = next((name for name in _EDITIONS if name in entries), None)
    # Every nerfstudio capture has images/ too, so also require a hash as the directory name.
    is_dl3dv = edition != "images" or re.fullmatch(r"[0-9a-f]{64}", directory.name)
    is_clip = is_dl3dv and "transforms.json" in entries
    return {"": partial(_read_clip, directory / edition)} if edition and is_clip else {}


def _read_clip(directory: Path) -> Clip:
    records, images = read_cameras(directory.with_name("transforms.json")), list_numbered_images(directory)
    rows = {parse_frame_number(name): row for row, name in enumerate(records.names or ())}
    clip = Clip("", open_image_stack(list(images.values())))
    return attach_cameras(clip, records, np.array([rows.get(number, -1) for number in images]))


LAYOUT = Layout("dl3dv", _find_clips, ("P2", "P3"))
