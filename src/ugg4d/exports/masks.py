"""Export masks for NeRF and Gaussian splatting trainers."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from ugg4d.imaging.masks import resize_mask
from ugg4d.io.media.frame_files import encode_png, format_frame_name, write_frame_files
from ugg4d.scene_data import SceneData


def write_masks(directory: Path, scene: SceneData, shot: Sequence[int]) -> None:
    """Write PNGs that are 0 on moving and masked pixels, which trainers ignore, and 255 elsewhere."""
    encode_white = cache(lambda size: encode_png(np.full(size[::-1], 255, np.uint8)))

    def encode(frame: int) -> bytes:
        size = scene.camera(frame).size
        excluded = [scene.motion[frame]] if scene.maps.motion[frame].any() else []
        excluded += [] if scene.masks is None else [resize_mask(~scene.masks[frame], size)]
        return encode_png(~np.any(excluded, 0) * np.uint8(255)) if excluded else encode_white(size)

    write_frame_files(directory, shot, lambda frame: format_frame_name(frame, True), encode)
