"""RealEstate10K: one camera file per clip. Users download the videos or extract the frames separately."""

import re
from collections.abc import Set
from functools import partial
from pathlib import Path

from ugg4d.data.clip import Clip
from ugg4d.data.layout import PATTERNS, Layout, Openers
from ugg4d.data.readers.assembly import attach_cameras, find_in_ancestors, to_frame_source
from ugg4d.io.association import match_frames
from ugg4d.io.cameras import read_cameras
from ugg4d.io.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, list_files
from ugg4d.io.media.frame_source import open_video
from ugg4d.io.media.images import open_image_stack
from ugg4d.io.text import read_lines
from ugg4d.runtime.errors import UserError

_CAMERA_FILE = re.compile(r"[0-9a-f]{16}\.txt")


def _find_clips(directory: Path, entries: Set[str]) -> Openers:
    names = [name for name in entries if _CAMERA_FILE.fullmatch(name)]
    # A text file next to a video of the same name is a caption, not a camera file.
    return {name[:-4]: partial(_read_clip, directory / name) for name in names if f"{name[:-4]}.mp4" not in entries}


def _read_clip(path: Path) -> Clip:
    records, split = read_cameras(path), path.parent
    assert records.timestamps is not None
    parents = (split, split.parent / "frames", split.parent / "frames" / split.name)
    if directory := next((parent / path.stem for parent in parents if (parent / path.stem).is_dir()), None):
        paths = list_files(directory, IMAGE_SUFFIXES)
        source = to_frame_source(open_image_stack(paths), None, paths)
    else:
        source = to_frame_source(*open_video(_find_video(path)))
    rows = match_frames(records, source, "cameras")
    return attach_cameras(Clip("", source.frames, timestamps=records.timestamps[rows]), records, rows)


def _find_video(path: Path) -> Path:
    """Find the uncut video, named after the YouTube id that ends the first line of the camera file `path`."""
    name = re.split(r"[=/]", next(read_lines(path))[1])[-1]
    video = find_in_ancestors(path.parent, *(f"videos/{name}{suffix}" for suffix in sorted(VIDEO_SUFFIXES)))
    if video is None:
        raise UserError(f"found neither a frame directory {path.stem}/ nor a video videos/{name}.mp4")
    return video


LAYOUT = Layout("realestate10k", _find_clips, PATTERNS[:4], fps=8)
