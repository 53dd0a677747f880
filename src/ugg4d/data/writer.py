"""Write a clip in the `clips` layout."""

import json
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ugg4d.data.clip import Clip
from ugg4d.io.media.frame_files import encode_png, format_frame_name, write_frame_files
from ugg4d.io.media.images import encode_jpeg
from ugg4d.runtime.errors import UserError

if TYPE_CHECKING:
    from ugg4d.data.procedural import ProceduralClip

MAX_DEPTH_CODE = 65534
"""65535 marks an invalid measurement."""


def write_clip(folder: str | Path, source: "Clip | ProceduralClip") -> Path:
    """Write clip.json, rgb/ and depth/ to the new or empty directory `folder`.

    Depth is stored in millimetres, or in a coarser unit if that would overflow 16 bits.
    """
    folder = Path(folder)
    if folder.exists() and any(folder.iterdir()):
        raise UserError(f"{folder} is not empty")
    folder.mkdir(parents=True, exist_ok=True)
    clip = source if isinstance(source, Clip) else source.as_clip(folder.name)
    indices = range(len(clip))
    format_jpeg_name, format_png_name = (partial(format_frame_name, lossless=lossless) for lossless in (False, True))
    write_frame_files(folder / "rgb", indices, format_jpeg_name, lambda index: encode_jpeg(clip.frames[index]))
    record = {key: getattr(clip, key) for key in ("metric", "translates", "caption", "timestamps", "c2w")}
    if clip.intrinsics is not None:
        record["K"] = clip.intrinsics[0] if (clip.intrinsics == clip.intrinsics[0]).all() else clip.intrinsics
    if clip.depth is not None:
        record["depth_unit_m"] = unit = max(0.001, *(float(depth.max()) / MAX_DEPTH_CODE for depth in clip.depth))
        codes = clip.depth.map(lambda depth: (depth / unit).round().astype(np.uint16))
        write_frame_files(folder / "depth", indices, format_png_name, lambda index: encode_png(codes[index]))
    present = {key: value for key, value in record.items() if value is not None}
    (folder / "clip.json").write_text(json.dumps(present, default=np.ndarray.tolist) + "\n")
    return folder
